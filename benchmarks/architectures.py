"""The share of a training step that the callbacks add, on unedited real architectures."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor, nn

from benchmarks.digits import silent_trainer
from benchmarks.timing import ms, once, parser, peer, row, table
from torch_normnets.callbacks import MaxNorm, NormBudget


class LanguageLSTM(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding, self.out = nn.Embedding(words, width), nn.Linear(width, words)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.out(self.lstm(self.embedding(tokens[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Task(LightningModule):
    def __init__(self, net: nn.Module, loss: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.net, self.loss = net.train(), loss

    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return self.loss(self.net, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)


def build(name: str, tiny: bool) -> tuple[Task, Tensor]:
    """A model with random weights, and a batch: GPT-2 small, ResNet-18 or a 2 × 512 LSTM."""
    torch.manual_seed(0)
    words = 50 if tiny else 10_000
    if name == "LSTM":
        net = LanguageLSTM(words, 8 if tiny else 512)
        return Task(net, lambda net, x: net(x)), torch.randint(words, (2 if tiny else 32, 65))
    import transformers

    if name == "GPT-2":
        sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": words} if tiny else {}
        net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        tokens = torch.randint(words, (2, 8) if tiny else (4, 256))
        return Task(net, lambda net, x: net(x, labels=x).loss), tokens
    widths = [4, 4, 8, 8] if tiny else [64, 128, 256, 512]
    config = transformers.ResNetConfig(
        embedding_size=widths[0], hidden_sizes=widths, depths=[2] * 4, layer_type="basic"
    )
    net = transformers.ResNetForImageClassification(config)
    images = torch.randn((2, 3, 64, 64) if tiny else (16, 3, 224, 224))
    return Task(net, lambda net, x: net(x, labels=(x[:, 0, 0, 0] > 0).long()).loss), images


class Stopwatch(Callback):
    """Times each step, and the part of it that is spent in another callback.

    A difference between two runs would drown in noise at these shares.
    """

    def __init__(self, watched: Callback) -> None:
        self.steps: list[tuple[float, float]] = []
        for hook in ("on_before_optimizer_step", "after_step"):
            setattr(watched, hook, self._timed(getattr(watched, hook)))

    def _timed(self, hook: Callable[..., None]) -> Callable[..., None]:
        def run(*args: object) -> None:
            once(lambda: None)  # lets a GPU finish the work that came before
            self.inside += once(lambda: hook(*args))

        return run

    def on_train_batch_start(self, *_: object) -> None:
        self.start, self.inside = time.perf_counter(), 0.0

    def on_train_batch_end(self, *_: object) -> None:
        self.steps.append((time.perf_counter() - self.start - self.inside, self.inside))


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    table("Time added to a step, with limits that bind", "model", "step", "MaxNorm", "NormBudget")
    for name in ("GPT-2", "ResNet", "LSTM") if peer("transformers") else ("LSTM",):
        cells = []
        for callback in (MaxNorm(0.3), NormBudget(10.0)):
            task, batch = build(name, args.quick)
            watch = Stopwatch(callback)
            silent_trainer(callback, watch, accelerator=args.device).fit(task, iter([batch] * 5))
            step, added = map(statistics.median, zip(*watch.steps[2:], strict=True))
            cells.append(f"{ms(added)}, {added / step:.1%}")
        row(name, ms(step), *cells)


if __name__ == "__main__":
    main()
