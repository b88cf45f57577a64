#!/bin/sh
# Installs what is missing of pgjdbc, psqlODBC and node-postgres, and of what they run on.
set -eu
cd "$(dirname "$0")"

missing=
javac -version >/dev/null 2>&1 || missing="$missing default-jdk-headless"
command -v node >/dev/null || missing="$missing nodejs"
command -v npm >/dev/null || missing="$missing npm"
for package in libpostgresql-jdbc-java odbc-postgresql libodbc2; do
    [ "$(dpkg-query --show --showformat '${db:Status-Status}' $package 2>/dev/null)" = installed ] ||
        missing="$missing $package"
done

if [ -n "$missing" ]; then
    command -v apt-get >/dev/null || { echo "These tests need Debian's or Ubuntu's packages:$missing" >&2; exit 1; }
    [ "$(id -u)" = 0 ] && as_root= || as_root=sudo
    echo "Installing with apt-get:$missing"
    $as_root apt-get update -qq || true  # One dead source must not hide the others.
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null
fi

if [ ! node_modules/.package-lock.json -nt package-lock.json ]; then
    npm ci --ignore-scripts --no-audit --no-fund
fi
