"""Link Debian's pyverbs into this virtual environment, if it was built for this Python.

It must match the installed libibverbs, so it cannot come from pip.
"""

import sysconfig
from pathlib import Path

DEBIAN = Path("/usr/lib/python3/dist-packages/pyverbs")

if __name__ == "__main__":
    link = Path(sysconfig.get_path("platlib")) / "pyverbs"
    if (DEBIAN / f"device{sysconfig.get_config_var('EXT_SUFFIX')}").exists() and not link.exists():
        link.symlink_to(DEBIAN)
