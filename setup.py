"""Lists the packages from their real folders: where git makes no symbolic links, modelzoo/layers is a text file."""

from setuptools import find_namespace_packages, setup

LINKED = {f"modelzoo.{folder}": folder for folder in ("configs", "layers", "platforms")}
FOLDERS = {"modelzoo": "modelzoo", **LINKED}
inner = {f"{name}.{found}" for name, folder in FOLDERS.items() for found in find_namespace_packages(folder)}

setup(package_dir=FOLDERS, packages=sorted(inner.union(FOLDERS)))
