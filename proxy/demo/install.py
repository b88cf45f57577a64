"""`python -m proxy.demo.install`: make sure that PostgreSQL's server programs are on this machine.

Only the Makefile runs this. `pgwide demo` itself installs nothing; it says what is missing.
"""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

from proxy.demo.programs import BIN_VARIABLE, ServerError, conda_prefix, find_programs

# Left to itself, Debian's package creates a system cluster and starts it at every boot.
_APT_SCRIPT = """
export DEBIAN_FRONTEND=noninteractive
apt-get update -qq || true  # One dead source must not hide the others.
apt-get install -qq --no-install-recommends postgresql-common
override=/etc/postgresql-common/createcluster.d/pgwide.conf
trap 'rm -f $override' EXIT
mkdir -p "$(dirname $override)"
echo 'create_main_cluster = false' > $override
apt-get install -qq --no-install-recommends postgresql
"""


def main() -> int:
    if not os.environ.get(BIN_VARIABLE):  # A wrong choice is the user's to correct.
        for install in (_install_from_debian, _install_from_conda_forge):
            with suppress(ServerError):
                find_programs()
                return 0
            install()
    try:
        find_programs()
    except ServerError as error:
        print(f"pgwide: {error}", file=sys.stderr)
        return 1
    return 0


def _install_from_debian() -> None:
    as_root = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    if shutil.which("apt-get") and (not as_root or _has_passwordless_sudo()):
        print("Installing PostgreSQL with apt-get", flush=True)
        subprocess.run([*as_root, "/bin/sh", "-ec", _APT_SCRIPT], check=False)


def _install_from_conda_forge() -> None:
    if conda := shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda"):
        print(f"Installing PostgreSQL from conda-forge into {conda_prefix()}", flush=True)
        options = ["--yes", "--quiet", "--override-channels", "-c", "conda-forge"]
        subprocess.run([conda, "create", *options, "--prefix", conda_prefix(), "postgresql"], check=False)


def _has_passwordless_sudo() -> bool:
    if not shutil.which("sudo"):
        return False
    return subprocess.run(["sudo", "--non-interactive", "true"], capture_output=True).returncode == 0


if __name__ == "__main__":
    sys.exit(main())
