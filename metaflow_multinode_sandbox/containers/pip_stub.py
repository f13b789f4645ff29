"""An image's `pip`: `install` succeeds for what the image already has, and never installs anything."""

import re
import sys
from importlib import metadata


def main() -> None:
    words = [word for word in sys.argv[1:] if not word.startswith("-")]
    if words[:1] != ["install"]:
        sys.exit("ERROR: the sandbox's pip knows only `install`.")
    for requirement in words[1:]:
        try:
            metadata.distribution(re.split(r"[^\w.-]", requirement)[0] or requirement)
        except metadata.PackageNotFoundError:
            sys.exit(f"ERROR: {requirement} is not in this image, and the sandbox has no package index.")


if __name__ == "__main__":
    main()
