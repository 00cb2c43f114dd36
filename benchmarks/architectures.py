"""The share of a training step that the callbacks add, on unedited real architectures."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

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


def step_times(name: str, args: argparse.Namespace, *makers: Callable[[], list]) -> list[float]:
    """Median seconds of a whole training step under each list of callbacks, taking turns."""
    task, batch = build(name, args.quick)
    optimizer, batch = task.to(args.device).configure_optimizers(), batch.to(args.device)
    is_gpu, rounds = args.device != "cpu", []
    batch = torch.cat([batch] * 8) if is_gpu else batch
    burst = 10 if is_gpu and not args.quick else 1  # a GPU's queue is part of what is measured

    def steps() -> None:
        for _ in range(burst):
            optimizer.zero_grad()
            with torch.autocast(args.device, torch.bfloat16, enabled=is_gpu):
                loss = task.training_step(batch, 0)
            loss.backward()
            optimizer.step()

    def timed(make: Callable[[], list]) -> float:
        with ExitStack() as stack:
            for callback in make():
                stack.enter_context(callback.attach(task, optimizer, steps=1))
            once(steps)
            return once(steps) / burst

    for _ in range(1 if args.quick else 9 if is_gpu else 3):
        rounds.append([timed(make) for make in makers])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    limits = {"MaxNorm": lambda: [MaxNorm(0.3)], "NormBudget": lambda: [NormBudget(10.0)]}
    table("Time added to a step, with limits that bind", "model", "step", *limits)
    for name in ("GPT-2", "ResNet", "LSTM") if peer("transformers") else ("LSTM",):
        alone, *limited = step_times(name, args, list, *limits.values())
        row(name, ms(alone), *(f"{ms(t - alone)}, {t / alone - 1:.1%}" for t in limited))


if __name__ == "__main__":
    main()
