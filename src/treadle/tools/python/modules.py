"""Import a user's Python file by its path, as it is on disk now."""

import os
import sys
import threading
import traceback
import zlib
from importlib import invalidate_caches, machinery
from os import PathLike, fsencode
from pathlib import Path
from types import FrameType, ModuleType

from treadle.core.errors import ConfigError, describe_error
from treadle.util.paths import PACKAGE
from treadle.util.text import decode

_LIBRARIES = tuple(os.path.join(each, "") for each in (PACKAGE, os.path.dirname(os.__file__)))

_lock = threading.RLock()  # `sys.path` and `sys.modules` belong to the whole process
_loaded: dict[Path, tuple[bytes | None, ModuleType]] = {}  # with its source, unless it is out of date
_siblings: dict[str, tuple[Path, dict[Path, int]]] = {}  # top-level name: its folder, and its files' times


def load_module(path: str | PathLike[str]) -> ModuleType:
    """The same module for as long as the file and its siblings stay the same."""
    file = Path(path).resolve()
    try:
        source = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    with _lock:
        if _drop_siblings(file.parent):  # any file of that folder may have imported the edited one
            _loaded.update({each: (None, _loaded[each][1]) for each in _loaded if each.parent == file.parent})
        if file not in _loaded or _loaded[file][0] != source:
            _loaded[file] = source, _execute(file, source)
        return _loaded[file][1]


def is_loaded(file: Path) -> bool:
    return file.resolve() in _loaded


def is_installed(path: str) -> bool:
    """Whether this belongs to Python, Treadle or a library, and not to the user."""
    path = os.path.join(path, "")
    return path.startswith(_LIBRARIES) or f"site-packages{os.sep}" in path or f"dist-packages{os.sep}" in path


def is_tool_folder(folder: str) -> bool:
    """Whether this is on `sys.path` only for the files that were loaded from it."""
    return isinstance(sys.path_importer_cache.get(folder), _SiblingFinder)


class _SiblingFinder(machinery.FileFinder):
    """Serves the user's own imports. Otherwise a file that a model wrote there under the name of a library,
    or of one that a library merely tries, would be run."""

    def __init__(self, folder: str) -> None:
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_filename.startswith("<frozen importlib._"):
            frame = frame.f_back
        importer = frame.f_code.co_filename if frame else ""
        # The name that `import_module` is given comes from the user, as with Django's settings.
        by_name = frame is not None and frame.f_globals.get("__name__") == "importlib"
        library = importer.startswith("<frozen") or is_installed(importer)
        if library and not by_name and "." not in fullname:
            return None
        return super().find_spec(fullname, target)


def _execute(file: Path, source: bytes) -> ModuleType:
    module = ModuleType(f"treadle_{file.stem.replace('.', '_')}_{zlib.crc32(fsencode(file)):08x}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # dataclasses and type hints look it up
    before, folder, cached = set(sys.modules), str(file.parent), sys.dont_write_bytecode
    if folder not in map(os.path.abspath, sys.path) and not is_installed(folder):
        sys.path_importer_cache[folder] = _SiblingFinder(folder)
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True  # a .pyc file misses an edit of equal length within one second
    invalidate_caches()
    try:
        text = source if b"coding" in source[:200] else decode(source, file)
        exec(compile(text, file, "exec", dont_inherit=True), vars(module))
    except SyntaxError as error:
        raise ConfigError(f"{error.filename or file}:{error.lineno}: {error.msg}") from None
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        if not lines and isinstance(error, ConfigError):
            raise
        where = f"{file}:{lines[-1]}" if lines else file
        raise ConfigError(f"{where}: {describe_error(error)}") from error
    finally:
        sys.dont_write_bytecode = cached
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)  # for imports inside functions, and last so that it shadows nothing
        _note_siblings(file.parent, set(sys.modules) - before)
    return module


def _note_siblings(folder: Path, names: set[str]) -> None:
    for name in names:
        top, file = name.partition(".")[0], Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if file == folder / f"{top}.py" or file.is_relative_to(folder / top):
            _siblings.setdefault(top, (folder, {}))[1][file] = _modified(file)


def _drop_siblings(folder: Path) -> bool:
    """Forget siblings that were edited, or that another folder's would be mistaken for. True if edited."""
    edited = any(
        _modified(file) != time
        for home, files in _siblings.values()
        if home == folder
        for file, time in files.items()
    )
    for top, (home, _) in list(_siblings.items()):
        if edited if home == folder else (folder / f"{top}.py").exists() or (folder / top).is_dir():
            del _siblings[top]
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]
    return edited


def _modified(file: Path) -> int:
    return file.stat().st_mtime_ns if file.exists() else 0
