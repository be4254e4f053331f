# What the two install checks share. It leaves the caller in an empty folder outside the checkout.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
uv=$root/ci/uv
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE VIRTUAL_ENV OMNI_PLATFORM

# uv builds each wheel from its sdist, so a file that either one leaves out is noticed.
build() {
  "$uv" build --quiet --directory "$root" --out-dir "$work/dist" "$@"
}

install() {
  [ -d "$1" ] || "$uv" venv --quiet "$1"
  "$uv" pip install --quiet --python "$1" --constraints "$root/ci/pins.txt" "${@:2}"
}

# Our names are not registered, so a package index could offer a stranger's.
assert_ours() {
  "$1/bin/python" - "${@:2}" <<'PYTHON'
import json, sys
from importlib import metadata

source, *expected = sys.argv[1:]
ours = {d.name: d for d in metadata.distributions() if d.name.startswith("omni-")}
assert sorted(ours) == sorted(expected), sorted(ours)
for name, distribution in ours.items():
    url = json.loads(distribution.read_text("direct_url.json"))["url"]
    assert url.startswith(source), f"{name} came from {url}"
PYTHON
}
