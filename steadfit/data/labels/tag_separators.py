"""Heuristics that infer the separator between the tags in one cell."""

from collections import Counter
from collections.abc import Collection

TAG_SEPARATORS = ";|, "  # between the tags in one cell, in order of precedence


def split_cell(cell: str, separator: str | None) -> list[str]:
    """Return the stripped, non-empty tokens of `cell`. A `separator` of None does not split."""
    tokens = cell.split(separator) if separator else [cell]
    return [token.strip() for token in tokens if token.strip()]


def detect_tag_separator(cells: Collection[str], expects_tags: bool) -> str | None:
    """Return the tag separator of these distinct `cells`. `expects_tags` requires less evidence."""
    separator = next(
        (candidate for candidate in TAG_SEPARATORS if any(candidate in cell for cell in cells)),
        None,
    )
    if separator is None or (expects_tags and separator != " "):
        return separator
    token_lists = [split_cell(cell, separator) for cell in cells]
    if not _has_recurring_token(token_lists):
        return None
    if separator in ";|" or _are_tag_combinations(token_lists, expects_tags):
        return separator
    return None


def _has_recurring_token(token_lists: list[list[str]]) -> bool:
    """Return whether a token of a multi-token cell also occurs in another cell."""
    cell_counts = Counter(token for tokens in token_lists for token in set(tokens))
    return any(
        cell_counts[token] > 1 for tokens in token_lists if len(tokens) > 1 for token in tokens
    )


def _are_tag_combinations(token_lists: list[list[str]], expects_tags: bool) -> bool:
    """Distinguish tag lists from class names with words in common, such as `red apple`."""
    vocabulary = {token for tokens in token_lists for token in tokens}
    standalone_tokens = {tokens[0] for tokens in token_lists if len(tokens) == 1}
    combinations = [tokens for tokens in token_lists if len(tokens) > 1]
    composed_count = sum(map(standalone_tokens.issuperset, combinations))
    are_mostly_composed = 2 * composed_count >= len(combinations)
    has_permutations = len(set(map(frozenset, token_lists))) < len(token_lists)
    has_small_vocabulary = len(token_lists) > 1.5 * len(vocabulary)
    has_varying_lengths = len(set(map(len, token_lists))) > 1
    if are_mostly_composed or has_permutations or (has_small_vocabulary and has_varying_lengths):
        return True
    return expects_tags and (
        len(token_lists) >= len(vocabulary)
        or any(map(standalone_tokens.intersection, combinations))
    )
