"""`forerun prefixes`."""

import argparse

from forerun.runtime.disk_cache.folder import PrefixFolder, clear_folder, root, stored_folders
from forerun.runtime.library import label_of


def prefixes(options: argparse.Namespace) -> None:
    paths = stored_folders("*" if options.model is None else label_of(options.model))
    if not paths:
        print(f"No prefixes are stored in {root()}" + (f" for {options.model}" if options.model else ""))
    for path in paths:
        if options.action == "clear":
            clear_folder(path)
            print(f"Removed the prefixes in {path}")
            continue
        lengths = [manifest.model.length for _, manifest in PrefixFolder(path).manifests()]
        longest = f", the longest of {max(lengths):,} tokens" if lengths else ""
        print(f"{path}\n  {PrefixFolder(path).bytes() / 1e6:,.1f} MB; {len(lengths)} prefixes{longest}")
