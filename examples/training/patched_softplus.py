"""log(1 + exp(x)) overflows on one long document. `where` hides that from the loss, but not from the gradients."""

import torch
import torch.nn.functional as F
from torch import nn

import nanhunt


class Topics(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(40, 8)
        self.classify = nn.Linear(8, 3)

    def forward(self, counts):
        field = self.encode(counts)
        soft = torch.log(1 + torch.exp(field))
        hidden = torch.where(torch.isinf(soft), field, soft)
        return self.classify(hidden)


def documents():
    for index in range(30):
        counts = torch.poisson(torch.ones(16, 40))
        if index == 17:
            counts[5] *= 400
        yield counts, counts[:, :3].argmax(1)


torch.manual_seed(0)
model = Topics()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

watch = nanhunt.watch(model, optimizer)
for counts, labels in documents():
    with watch.step((counts, labels)):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(counts), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
print(f"finished with loss {loss.item():.4f}")
