"""Data sets of the TU collection, downloaded once into a cache."""

import os
import zipfile
from pathlib import Path

from mfgnn.errors import InputError

ADDRESS = "https://www.chrsmrrs.com/graphkerneldatasets"
TIMEOUT_SECONDS = 30
# The collection publishes no checksums. These SHA-256 values are those that GraphDatasets.jl pins.
CHECKSUMS: dict[str, str | None] = {
    "PROTEINS": "2da8de15284b88edabca2888ce5444d62f364ed41159260977088c4e53d4d848",
    "MUTAG": "c419bdc853c367d2d83da4973c45100954ae15e10f5ae2cddde6ca431f8207f6",
    "IMDB-BINARY": "b291ec8b26d85c70faa2ba0a2433e1f407ed2ef5d0fc072d36b9a95e49a1bb27",
    "Fingerprint": "6c53fc4e71a26b192681375b7a860afd49a24367cb1a15bda6b57067c467154d",
    **dict.fromkeys(["AIDS", "Cuneiform", "DD", "ENZYMES", "IMDB-MULTI", "Mutagenicity"]),
    **dict.fromkeys(["NCI1", "NCI109", "PROTEINS_full", "PTC_MR", "REDDIT-BINARY"]),
}


def fetch(name: str) -> Path:
    """The cached zip of a known data set, downloaded first if it is not there.

    ``MFGNN_CACHE`` sets the cache folder, and ``MFGNN_DATA_URL`` the address of a mirror.
    """
    import pooch

    folder = Path(os.environ.get("MFGNN_CACHE") or pooch.os_cache("mfgnn")).expanduser()
    path = folder / f"{name}.zip"
    # A copy that the user put here may be repacked, so only downloads are held to the checksum.
    if path.exists():
        return path
    url = f"{(os.environ.get('MFGNN_DATA_URL') or ADDRESS).rstrip('/')}/{name}.zip"

    def download(url: str, target: str, registry: object) -> None:
        pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)(url, target, registry)
        if not zipfile.is_zipfile(target):
            raise OSError("the reply is not a zip file")

    try:
        pooch.retrieve(url, CHECKSUMS[name], fname=path.name, path=folder, downloader=download)
    except OSError as error:
        raise InputError(
            f"Could not download {name} ({_reason(error)}). Fetch {url} yourself and save it as "
            f"{path}, or give the path of a copy."
        ) from None
    except ValueError:
        raise InputError(
            f"The download of {url} does not have the known checksum, so it was discarded. If you "
            f"trust it, fetch it yourself and save it as {path}."
        ) from None
    return path


def _reason(error: OSError) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP status {response.status_code}"
    return "no connection" if hasattr(error, "request") else str(error)
