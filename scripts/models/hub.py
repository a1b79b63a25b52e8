"""Downloads from Hugging Face, into its client's own cache."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from scripts.errors import DownloadError


def download(repository: str, file_name: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file_name))
    # A broken transfer raises whatever the client's HTTP library does, with no common base.
    except Exception as error:
        # The client reports a refusal as a miss in its cache; the cause has the real reason.
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
        reason = str(cause or error).strip().partition("\n\n")[0].replace("\n", " ")
        raise DownloadError(f"cannot download {file_name} of {repository}: {reason}") from error
