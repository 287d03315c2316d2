"""Recognising a model's tensors under the names that wrappers and other classes have saved them with."""

from collections.abc import Collection, Iterator
from itertools import accumulate, product

from modelzoo.checkpoint.layout import Naming, unwrapped


def respelled(keys: Collection[str], known: Collection[str], naming: Naming, *, is_whole: bool = True) -> list[str]:
    """A name for each of `keys`, by the one rule that finds most of the `known` names.

    The first rule changes nothing and wins a tie, so what was saved under `naming` is read as it was written. Only for
    a whole model is a prefix guessed, since only there would a wrong guess show as missing tensors.
    """
    best, most = list(keys), -1
    for names in _readings([unwrapped(key) for key in keys], known, naming, is_whole):
        if (found := len({name for name in names if name in known})) > most:
            best, most = names, found
        if all(name in known or naming.ignores(name) for name in best):
            break
    return best


def _readings(keys: list[str], known: Collection[str], naming: Naming, is_whole: bool) -> Iterator[list[str]]:
    wrappers, decoders = [""], [""]
    if is_whole and keys:
        # A wrapper's prefix is on most of the names, and so on the middle one.
        wrappers += accumulate(f"{part}." for part in sorted(keys)[len(keys) // 2].split(".")[:-1])
        # transformers' AutoModel saves the decoder alone.
        decoders += [naming.saved_name("model.embed_tokens.weight").partition(".")[0] + "."]
    for decoder, wrapper in product(decoders, wrappers):
        inner = [key.removeprefix(wrapper) for key in keys]
        for names in (inner, map(naming.read_name, inner)):
            yield [name if name in known or naming.ignores(name) else decoder + name for name in names]
