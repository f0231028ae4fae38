"""`make install` runs this first, to name a platform that torch has no build for."""

import platform
import sys

if not (3, 11) <= sys.version_info[:2] <= (3, 14):
    cause = f"This is Python {platform.python_version()}, and 3.11 to 3.14 is needed."
    sys.exit(f"{cause} Name another: make install PYTHON=python3.13")

if sys.platform == "darwin":
    if platform.machine() != "arm64":
        cure = "On Apple silicon, use a Python that is built for arm64."
        sys.exit(f"torch has no build for an Intel Mac. {cure}")
    macos = platform.mac_ver()[0]
    if int(macos.partition(".")[0]) < 14:
        sys.exit(f"torch needs macOS 14 or later, and this is {macos}.")
