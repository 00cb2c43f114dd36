"""A hierarchy of real sentences: WordNet 3.0's nouns, embedded by a frozen model."""

from pathlib import Path

import torch
from torch import Tensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def nouns(path: Path, root: str) -> tuple[list[str], Tensor]:
    """The definitions below the first sense of `root` in data.noun; and [node, ancestor] pairs."""
    texts, parents = {}, {}
    for line in path.read_text(encoding="utf-8").splitlines():
        if line[:1].isdigit():
            entry, _, gloss = line.partition(" | ")
            fields = entry.split()
            texts[fields[0]] = f"{fields[4].replace('_', ' ')}: {gloss.split(';')[0].strip()}"
            parents[fields[0]] = [fields[i + 1] for i, mark in enumerate(fields) if mark == "@"]

    def ancestors(node: str) -> set[str]:
        return {above for parent in parents[node] for above in (parent, *ancestors(parent))}

    top = next(node for node, text in texts.items() if text.startswith(f"{root}:"))
    kept = {node: i for i, node in enumerate(n for n in texts if top in ancestors(n))}
    links = [(kept[n], kept[above]) for n in kept for above in sorted(ancestors(n) & kept.keys())]
    return [texts[node] for node in kept], torch.tensor(links)


@torch.no_grad()
def embedded(texts: list[str]) -> Tensor:
    """Unit vectors `[N, 384]`."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    vectors = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor([len(text) for text in texts]).argsort(stable=True).split(64):
        tokens = tokenizer([texts[i] for i in rows], padding=True, return_tensors="pt")
        states = model(**tokens).last_hidden_state
        vectors[rows] = (states * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(vectors)


def load(path: Path, root: str) -> tuple[Tensor, Tensor]:
    """The embeddings and the [node, ancestor] pairs, which are cached in `outputs/`."""
    cache = Path("outputs", f"wordnet_{root}.pt")
    if not cache.exists():
        texts, links = nouns(path, root)
        cache.parent.mkdir(exist_ok=True)
        torch.save((embedded(texts), links), cache)
    return torch.load(cache, weights_only=True)
