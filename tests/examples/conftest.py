import tomllib

import pytest

from support.docs import ROOT


@pytest.fixture
def install_example(tmp_path, monkeypatch):
    """Installs one of examples/ for child processes, with the entry points that it declares.

    ci/install does the same with real wheels.
    """

    def install(name):
        example = ROOT / "examples" / name
        project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
        info = tmp_path / "site" / f"{name.replace('-', '_')}-{project['version']}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {project['version']}\n")
        lines = []
        for group, entries in project["entry-points"].items():
            lines += [f"[{group}]", *(f"{key} = {value}" for key, value in entries.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        monkeypatch.setenv("PYTHONPATH", f"{info.parent}:{example / 'src'}")
        monkeypatch.delenv("OMNI_PLATFORM")
        monkeypatch.chdir(tmp_path)

    return install
