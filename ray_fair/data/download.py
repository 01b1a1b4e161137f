"""Atomic downloads that are verified against a SHA-256 checksum."""

import logging
from pathlib import Path

TIMEOUT_SECONDS = 30

logger = logging.getLogger("ray_fair")


class DownloadError(Exception):
    """A transfer failed, or the file does not have the expected checksum."""


def download_file(url: str, destination: Path, sha256: str) -> None:
    """Download `url` to `destination`, which is created only if the file's hash is `sha256`.

    Raises:
        DownloadError: The transfer or the verification failed.
    """
    import pooch

    logger.info("Downloading %s", url)
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        # pooch's own directory creation fails if another process creates it concurrently.
        destination.parent.mkdir(parents=True, exist_ok=True)
        pooch.retrieve(
            url,
            known_hash=f"sha256:{sha256}",
            fname=destination.name,
            path=destination.parent,
            downloader=pooch.HTTPDownloader(chunk_size=1 << 20, timeout=TIMEOUT_SECONDS),
        )
    except (OSError, ValueError) as error:
        raise DownloadError(str(error).rstrip(".")) from None
    logger.info("Saved %s (%.1f MB)", destination, destination.stat().st_size / 1e6)
