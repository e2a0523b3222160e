"""A folder of tiny wheels, as the only package index that real uv has."""

import os
import zipfile


def write_wheel(folder, name, version, requires=()):
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info, needs = f"{name}-{version}.dist-info", "".join(f"Requires-Dist: {item}\n" for item in requires)
        wheel.writestr(f"{name}/__init__.py", f"VERSION = {version!r}\n")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def use_only(wheels, monkeypatch, *, offline):
    """uv's settings and cache, and the harness's cache, lie beside the folder."""
    folder = wheels.parent
    settings = f'offline = {str(offline).lower()}\nno-index = true\nfind-links = ["{wheels}"]\n'
    (folder / "uv.toml").write_text(settings)
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_CONFIG_FILE", str(folder / "uv.toml"))
    monkeypatch.setenv("UV_CACHE_DIR", str(folder / "uv"))
    monkeypatch.setenv("VLLM_HARNESS_CACHE", str(folder / "cache"))
