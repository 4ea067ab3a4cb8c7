"""A server's address and key, as people type them."""

from urllib.parse import urlsplit

from stage.api import SetupError


def base_url(url: str) -> str:
    """Return the server's root URL, from an address with or without its scheme and /v1."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise SetupError(f"{url!r} is not a URL like http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.query:
        raise SetupError(
            "the URL is shown and saved, so it may hold no password or query; use --api-key"
        )
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
    return f"{parts.scheme}://{parts.netloc}{path.removesuffix('/v1')}"


def clean_key(api_key: str | None) -> str | None:
    if api_key and not api_key.strip().isprintable():
        raise SetupError("the API key holds a line break or another control character")
    return api_key and api_key.strip()
