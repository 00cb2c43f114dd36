"""Fine-tunes a pretrained sentence encoder, and measures what it forgets.

The new task is to tell sentences from the same words shuffled, which the encoder was not built for.
Its old skill is search: finding the description of a function from its name. Both come from the
docstrings of Python's standard library. The model is downloaded from Hugging Face.
"""

import argparse
import ast
import copy
import logging
import random
import statistics
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import transformers
from torch import Tensor, nn

from torch_normnets.callbacks import NormBudget, NormPenalty

TOKENS, BATCH = 14, 16


class Method(NamedTuple):
    callbacks: Callable[[], list[L.Callback]] = list
    decay: float = 0.0
    lr: float = 2e-4
    share_of_steps: float = 1.0


def within(distance: float) -> Method:
    """Each matrix stays within this share of its own norm from its pretrained value."""
    options = {"params": "encoder", "per": "tensor", "relative": True, "center": "initial"}
    return Method(lambda: [NormBudget(distance, **options)])


def l2_sp(strength: float) -> Method:
    return Method(lambda: [NormPenalty(strength, params="encoder", center="initial")])


METHODS = {
    "frozen encoder": Method(lr=0),
    "no limit": Method(),
    **{f"distance limit {x:g}": within(x) for x in (0.003, 0.01, 0.02)},
    **{f"L2-SP {x:g}": l2_sp(x) for x in (1, 0.1, 0.01)},
    **{f"weight decay {x:g}": Method(decay=x) for x in (0.1, 10)},
    **{f"stopped at {x:.0%}": Method(share_of_steps=x) for x in (0.1, 0.25, 0.5)},
    **{f"rate {x:g}": Method(lr=x) for x in (2e-5, 5e-5)},
}


class Classifier(L.LightningModule):
    """An ordinary model, which knows nothing of torch_normnets."""

    def __init__(self, encoder: nn.Module, method: Method) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, 2)
        self.encoder.requires_grad_(method.lr > 0).embeddings.requires_grad_(False)
        self.method = method

    def forward(self, tokens: Tensor) -> Tensor:
        is_used = tokens != self.encoder.config.pad_token_id
        states = self.encoder(tokens, attention_mask=is_used).last_hidden_state
        return (states * is_used[..., None]).sum(1) / is_used.sum(1, keepdim=True)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.head(self(batch[0])), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        body = {"params": self.encoder.parameters(), "lr": self.method.lr}
        groups = [body | {"weight_decay": self.method.decay}, {"params": self.head.parameters()}]
        return torch.optim.AdamW(groups, 1e-2, weight_decay=0, fused=True)


def docstrings() -> list[tuple[str, str]]:
    """The names and first lines of functions, each once, in a fixed random order."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                line = (ast.get_docstring(node) or "").partition("\n")[0].rstrip(".").lower()
                if len(line.split()) >= 5:
                    found[line] = f"{path.stem} {node.name}".replace("_", " ")
    return random.Random(0).sample([(name, line) for line, name in found.items()], len(found))


class Data:
    def __init__(self, tokenizer: Callable, tests: int) -> None:
        def encode(texts: Sequence[str]) -> Tensor:
            options = {"max_length": TOKENS, "padding": "max_length", "truncation": True}
            return tokenizer(list(texts), return_tensors="pt", **options)["input_ids"]

        names, lines = zip(*docstrings(), strict=True)
        self.names, self.descriptions = encode(names[:tests]), encode(lines[:tests])
        words, draw = [line.split() for line in lines[tests:]], random.Random(0)
        texts = [draw.sample(x, len(x)) if i % 2 else x for i, x in enumerate(words)]
        tokens, is_shuffled = encode([*map(" ".join, texts)]), torch.arange(len(texts)) % 2
        self.test = tokens[:tests], is_shuffled[:tests]
        self.train = tokens[tests:], is_shuffled[tests:]

    def batches(self, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randint(len(self.train[0]), (steps, BATCH)):
            yield self.train[0][rows], self.train[1][rows]

    @torch.no_grad()
    def scores(self, model: Classifier) -> tuple[float, float]:
        """The accuracy on the new task, and how often search finds the right description first."""
        model.eval()
        hits = model.head(model(self.test[0])).argmax(1) == self.test[1]
        found = model(self.names) @ nn.functional.normalize(model(self.descriptions)).T
        is_found = found.argmax(1) == torch.arange(len(found))
        return hits.float().mean().item(), is_found.float().mean().item()


def tuned(encoder: nn.Module, data: Data, method: Method, steps: int, seed: int) -> Classifier:
    torch.manual_seed(seed)
    model = Classifier(copy.deepcopy(encoder), method).train()
    steps = max(1, round(steps * method.share_of_steps))
    trainer = L.Trainer(devices=1, max_steps=steps, callbacks=method.callbacks(), barebones=True)
    trainer.fit(model, data.batches(steps))
    return model


def main(argv: Sequence[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    default = "sentence-transformers/all-MiniLM-L6-v2"
    parser.add_argument("--model", default=default, help="a BERT-like encoder, by name or folder")
    parser.add_argument("--steps", type=int, default=60, help=f"of {BATCH} sentences")
    parser.add_argument("--tests", type=int, default=250, help="sentences held out for each task")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="of the runs")
    parser.add_argument("--only", default="", help="run the methods whose names contain this")
    args = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*LeafSpec")

    encoder = transformers.AutoModel.from_pretrained(args.model)
    data = Data(transformers.AutoTokenizer.from_pretrained(args.model), args.tests)
    print("| method | new task | at worst | search | at worst |\n" + "| --- " * 5 + "|")
    results = {}
    for name in filter(lambda name: args.only in name, METHODS):
        models = (tuned(encoder, data, METHODS[name], args.steps, seed) for seed in args.seeds)
        columns = [*zip(*map(data.scores, models), strict=True)]
        results[name] = tuple(map(statistics.fmean, columns))
        cells = (f"{statistics.fmean(x):.1%} | {min(x):.1%}" for x in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return results


if __name__ == "__main__":
    main()
