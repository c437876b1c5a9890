"""What a file's name says about it, and how names are put into shards and messages."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

import xxhash

IMAGE_EXTENSIONS = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "gif", "bmp", "tif", "tiff"}
    | {"heic", "heif", "hif", "avif", "jp2", "ppm", "pgm", "pbm", "pnm"}
)
_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$", re.IGNORECASE)
_SYSTEM_FOLDERS = r"__MACOSX|@eaDir|lost\+found|System Volume Information|\$RECYCLE\.BIN"
_STRAY = re.compile(rf"(?:^|/)(?:\.(?!\.?/)|(?:{_SYSTEM_FOLDERS})/|Thumbs\.db$|desktop\.ini$)")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(?![a-z])", flags=re.IGNORECASE
)
_UNSAFE = re.compile(r"^/|^_(?=_)|[\x00-\x1f\udc80-\udcff]")


def extension(name: str) -> str:
    """The last extension, in lower case and without its dot; empty when there is none."""
    _, dot, last = name.rpartition(".")
    return last.lower() if dot and "/" not in last else ""


def is_stray(path: str) -> bool:
    """Hidden files and folders, and the thumbnails and resource forks that systems leave beside photos."""
    return _STRAY.search(path) is not None


def is_image(path: str) -> bool:
    return extension(path) in IMAGE_EXTENSIONS and not is_stray(path)


def is_tar(name: str) -> bool:
    return _TAR.search(name) is not None


def is_archive(name: str) -> bool:
    return is_tar(name) or extension(name) == "zip"


def archive_stem(name: str) -> str:
    return _TAR.sub("", name) if is_tar(name) else name.rpartition(".")[0]


def split_of(name: str) -> str | None:
    """ "train", "val" or "test", when a name such as "imagenet1k-validation-03.tar" has such a word in it."""
    found = _SPLIT.findall(name)
    return next(s for s in ("train", "val", "test") if found[-1].lower().startswith(s)) if found else None


def without_split(name: str) -> str:
    return _SPLIT.sub("*", name)


def is_split_folder(name: str) -> bool:
    """ "val" and "train2017" are splits; "bullet_train" and "test tube" are classes."""
    return _SPLIT.fullmatch(re.sub(r"[-_ ]?(\d+|set|data|images)$", "", name)) is not None


def escape_key(path: str) -> str:
    """A file's path as a WebDataset key, which must have no dot. `unescape_key` undoes it."""
    key = path.replace("%", "%25").replace(".", "%2E")
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]) & 0xFF:02X}", key)


def unescape_key(key: str) -> str:
    plain = key.replace("%2E", ".")
    return unquote(plain, errors="surrogateescape") if "%" in plain else plain


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def printable(name: str) -> str:
    """A name that is safe in a terminal, a log or JSON: control codes and stray bytes are spelled out."""
    text = to_bytes(name).decode("utf-8", "backslashreplace")
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def some(names: Iterable[str], shown: int = 5) -> str:
    """ "a, b, c and 7 more", for messages."""
    names = list(names)
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(printable(name[:200]) for name in names[:shown]) + more


def digest_of(parts: Iterable[object]) -> str:
    """A short stable name for a list of values."""
    return xxhash.xxh3_128_hexdigest(to_bytes("\0".join(map(str, parts))))
