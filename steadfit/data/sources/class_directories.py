"""Detecting which directories of a source are the classes."""

from collections.abc import Iterable
from functools import cache

from steadfit.data.ambiguity import (
    LABEL_PATTERN_FIXES,
    PARENT_DIRECTORY_LABEL_FIX,
    UNASSIGNED_TO_TRAIN_FIX,
    AmbiguousSourceError,
    suggest_class_directories,
)
from steadfit.data.labels.parsing import is_unlabeled_marker
from steadfit.data.source_files import (
    DirectoryTree,
    SourceFiles,
    detect_split_directories,
    get_basename,
    get_directory,
    list_path_prefixes,
)
from steadfit.data.split_names import is_generic_name, parse_split_hint
from steadfit.runtime.errors import format_sample


def find_class_directories(
    files: SourceFiles, images: list[str], table_class_names: Iterable[str]
) -> dict[str, str]:
    """Map each of `images` that is inside a class directory to that directory.

    `table_class_names` are the classes that label tables have already defined.
    """
    tree, class_names = DirectoryTree(images), set(table_class_names)
    class_directories: set[str] = set()
    stack = [""]
    while stack:
        parent = stack.pop()
        children = [
            path for path in tree.children[parent] if not is_unlabeled_marker(get_basename(path))
        ]
        directories_to_visit = _select_directories_to_visit(tree, parent, children, class_names)
        if directories_to_visit is None:
            _check_no_split_among_classes(files, tree, parent, children)
            class_directories.update(children)
            class_names.update(map(get_basename, children))
        else:
            stack += reversed(directories_to_visit)

    @cache
    def find_class_ancestor(directory: str) -> str:
        ancestors = list_path_prefixes(directory)
        return next((path for path in ancestors if path in class_directories), "")

    directories_by_image = {image: find_class_ancestor(get_directory(image)) for image in images}
    unlabeled_images = [image for image in images if not directories_by_image[image]]
    _check_no_class_outside_splits(files, unlabeled_images, class_names)
    return {image: directory for image, directory in directories_by_image.items() if directory}


def _select_directories_to_visit(
    tree: DirectoryTree, parent: str, children: list[str], class_names: set[str]
) -> list[str] | None:
    """Return the `children` to descend into, train first, or None if they are the classes."""
    splits = detect_split_directories(children)
    non_splits = [path for path in children if path not in splits]
    if len(children) == 1 and get_basename(children[0]) not in class_names:
        [child] = children
        if (
            tree.children[child]
            or is_generic_name(get_basename(child))
            or _is_placeholder_class(child, parent)
        ):
            return children
    are_leaves = not any(tree.children[path] for path in splits)
    are_splits = len(set(splits.values())) > 1 and not (are_leaves and len(non_splits) > 1)
    if are_splits or not non_splits:
        return sorted(splits, key=lambda path: splits[path] != "train")
    return None


def _is_placeholder_class(directory: str, parent: str) -> bool:
    """Detect a dummy class such as test/unknown/, which only satisfies an ImageFolder loader."""
    name = get_basename(directory)
    return bool(
        parent and (parse_split_hint(name) or name.lower().startswith(("unknown", "unlabel")))
    )


def _check_no_split_among_classes(
    files: SourceFiles, tree: DirectoryTree, parent: str, children: list[str]
) -> None:
    """Raise if one of the class directories in `children` could be a split instead.

    Without subdirectories, train/ counts as a class, and so does test/ next to one other class.
    """
    splits = detect_split_directories(children)
    non_splits = [path for path in children if path not in splits]
    for path, split in splits.items():
        has_subdirectories = bool(tree.children[path])
        if not has_subdirectories and (split == "train" or len(non_splits) < 2):
            continue
        directories_to_exclude = non_splits if has_subdirectories else [path]
        raise AmbiguousSourceError(
            f"Is {path} a split, or a class like {non_splits[0]}?",
            [
                files.suggest_exclusion(
                    f"exclude {format_sample(directories_to_exclude)}",
                    files.list_images_in(*directories_to_exclude),
                ),
                PARENT_DIRECTORY_LABEL_FIX if has_subdirectories else LABEL_PATTERN_FIXES[0],
                suggest_class_directories(parent, files.common_prefix),
            ],
        )


def _check_no_class_outside_splits(
    files: SourceFiles, unlabeled_images: list[str], class_names: set[str]
) -> None:
    """Raise if any of `unlabeled_images` is inside a directory that is named like a class."""
    images_outside_splits = []
    for image in unlabeled_images:
        names = image.removeprefix(files.common_prefix).split("/")[:-1]
        if class_names.intersection(names) and not any(map(is_unlabeled_marker, names)):
            images_outside_splits.append(image)
    if images_outside_splits:
        example = images_outside_splits[0]
        raise AmbiguousSourceError(
            f"{get_directory(example)} has the name of a class, but is in no split.",
            [
                files.suggest_exclusion(f"exclude images such as {example}", images_outside_splits),
                PARENT_DIRECTORY_LABEL_FIX,
                PARENT_DIRECTORY_LABEL_FIX.merge_with(UNASSIGNED_TO_TRAIN_FIX),
            ],
        )
