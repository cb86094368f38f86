"""A GAN that trains in fp32 fails in fp16: one hot pixel gives a score whose square passes 65504."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from nanhunt.capture.lightning import WatchCallback


class LeastSquares(nn.Module):
    def forward(self, score, label):
        return ((score - label) ** 2).mean()


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(8, 1024), nn.Sigmoid(), nn.Unflatten(1, (1, 32, 32)))
        self.critic = nn.Sequential(nn.Conv2d(1, 4, 3), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 3))
        self.gan_loss = LeastSquares()

    def training_step(self, real):
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(torch.randn(len(real), 8, device=self.device))

        critic_loss = self.gan_loss(self.critic(real), 1.0) + self.gan_loss(self.critic(fake.detach()), 0.0)
        critic_optimizer.zero_grad()
        self.manual_backward(critic_loss)
        critic_optimizer.step()

        generator_loss = self.gan_loss(self.critic(fake), 1.0)
        generator_optimizer.zero_grad()
        self.manual_backward(generator_loss)
        generator_optimizer.step()
        self.log("loss", generator_loss)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), lr=2e-3, eps=1e-3) for part in (self.generator, self.critic)]


torch.manual_seed(0)
images = torch.rand(80, 1, 32, 32)
images[49, 0, 10, 10] = 6000.0
trainer = lightning.Trainer(
    max_epochs=1,
    precision="16-true",
    devices=1,
    logger=False,
    enable_checkpointing=False,
    callbacks=[WatchCallback()],
)
trainer.fit(Gan(), DataLoader(images, batch_size=4))
print(f"finished with loss {trainer.callback_metrics['loss'].item():.4f}")
