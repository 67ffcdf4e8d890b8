"""Recognizing train, val and test in directory names, file names and table cells."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

HELD_OUT_SPLITS = ("val", "test")
_SPLITS_BY_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "t10k", "holdout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),  # val if only test exists, otherwise test
    "trainval": "trainval",  # train, unless another source of splits assigns val
}
_GENERIC_WORDS = {
    *("", "image", "images", "img", "imgs", "photos", "pictures", "pics", "files", "folder"),
    *("split", "list", "label", "labels", "annotations", "of"),
}


class SplitHint(NamedTuple):
    """The split that a name mentions. It can also be `trainval` or `eval`."""

    split: str
    other_words: tuple[str, ...]  # the non-generic words, such as `seg` in `seg_train`


@lru_cache(4096)
def parse_split_hint(name: str) -> SplitHint | None:
    """Return the split that `name` mentions, or None if it mentions none or conflicting ones."""
    words = _tokenize_name(name)
    splits = {_SPLITS_BY_WORD[word] for word in words if word in _SPLITS_BY_WORD}
    other_words = tuple(
        word for word in words if word not in _SPLITS_BY_WORD and word not in _GENERIC_WORDS
    )
    if splits == {"train", "val"}:
        return SplitHint("trainval", other_words)
    return SplitHint(splits.pop(), other_words) if len(splits) == 1 else None


def is_generic_name(name: str) -> bool:
    """Return whether `name` is too generic to be a class name, such as `images` or `dataset`."""
    words = _tokenize_name(name)
    return bool(words) and _GENERIC_WORDS.issuperset(words)


def parse_split_name(name: str) -> str | None:
    """Return train, val or test for a name such as `x_train` or `t10k`, and otherwise None."""
    split = map_names_to_splits([name]).get(name)
    return "train" if split == "trainval" else split


def find_split_component(table_name: str) -> str:
    """Return the last sheet, file or directory name in `table_name` with a split hint, or ""."""
    without_extension = re.sub(r"\.\w+(?=:|$)", "", table_name)
    components = re.split("[/:]", without_extension)
    return next(filter(parse_split_hint, reversed(components)), "")


def map_names_to_splits(names: Iterable[str]) -> dict[str, str]:
    """Map each name with a split hint to train, val, test or trainval."""
    hints = _parse_split_hints(names)
    splits = {hint.split for hint in hints.values()}
    eval_split = "val" if "test" in splits and "val" not in splits else "test"
    return {
        name: eval_split if hint.split == "eval" else hint.split for name, hint in hints.items()
    }


def detect_sibling_splits(names: Collection[str]) -> dict[str, str]:
    """Map the sibling `names` that unambiguously denote splits, unlike `test_tube`, to the splits.

    A name is unambiguous if it has no other words, if it has a counterpart (`seg_train` and
    `seg_test`), or if it supplies a split that the unambiguous names lack.
    """
    has_invalid_class = any(name.lower() == "invalid" for name in names)
    hints = _parse_split_hints(
        name for name in names if not (has_invalid_class and name.lower() == "valid")
    )
    unambiguous_names = _find_exact_or_paired_names(hints)
    assigned_splits = {hints[name].split for name in unambiguous_names}
    are_all_splits = len(hints) == len(names) and len({hint.split for hint in hints.values()}) > 1
    if len(assigned_splits) > 1 or are_all_splits:
        unambiguous_names |= {
            name for name, hint in hints.items() if hint.split not in assigned_splits
        }
    return map_names_to_splits(name for name in hints if name in unambiguous_names)


def _tokenize_name(name: str) -> list[str]:
    """Split `name` into lowercase words, and strip the suffixes `data`, `set` and `dataset`."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"t10k|[^\W\d_]+", spaced_name)
    return [re.sub(r"(data)?(set)?$", "", word) for word in words]


def _parse_split_hints(names: Iterable[str]) -> dict[str, SplitHint]:
    hints = {name: parse_split_hint(name) for name in names}
    return {name: hint for name, hint in hints.items() if hint}


def _find_exact_or_paired_names(hints: dict[str, SplitHint]) -> set[str]:
    splits_by_other_words = defaultdict(set)
    for hint in hints.values():
        splits_by_other_words[hint.other_words].add(hint.split)
    return {
        name
        for name, hint in hints.items()
        if not hint.other_words or len(splits_by_other_words[hint.other_words]) > 1
    }
