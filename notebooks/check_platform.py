"""`make install` runs this first. Where torch 2.13.0 has no build, pip would only say that it finds no version."""

import platform
import sys

if not (3, 11) <= sys.version_info[:2] <= (3, 14):
    found = platform.python_version()
    sys.exit(f"This is Python {found}, and 3.11 to 3.14 is needed. Name one: make install PYTHON=python3.13")

if sys.platform == "darwin":
    if platform.machine() != "arm64":
        sys.exit("torch has no build for an Intel Mac. On Apple silicon, use a Python that is built for arm64.")
    if int(platform.mac_ver()[0].partition(".")[0]) < 14:
        sys.exit(f"torch needs macOS 14 or later, and this is {platform.mac_ver()[0]}.")
