"""The fork server, with a diagnosis as each child's work."""

from nanhunt import api, examples
from nanhunt.progress import OnProgress
from nanhunt_worker.child.protocol import Order
from nanhunt_worker.child.server import serve


def warm_up() -> None:
    api.warm_up("torch")
    api.warm_up("onnx")


def diagnose(order: Order, progress: OnProgress) -> None:
    files = examples.build(order.example, order.temp) if order.example else [order.upload / n for n in order.names]
    api.diagnose(*files, out=order.out, progress=progress, **order.options.model_dump(exclude_defaults=True))


if __name__ == "__main__":
    serve(warm_up, diagnose)
