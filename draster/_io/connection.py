"""How to reach a bucket or a web server: `storage_options`, and credentials, which never show."""

from __future__ import annotations

import base64
import datetime
import functools
import os
import re
import urllib.parse
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from draster._io.folder import StorageOptions

# Our name for each option, and the others that s3fs, gcsfs, boto3 and obstore give it.
_OPTIONS: dict[str, dict[str, tuple[str, ...]]] = {
    "s3": {
        "key": ("username", "aws_access_key_id", "access_key_id"),
        "secret": ("password", "aws_secret_access_key", "secret_access_key"),
        "token": ("aws_session_token", "session_token"),
        "endpoint_url": ("endpoint", "aws_endpoint_url"),
        "region": ("region_name", "aws_region"),
        "anon": ("skip_signature",),
        "profile": ("profile_name",),
        "requester_pays": ("request_payer",),
        "retries": (),
    },
    "gs": {"token": ("service_account",), "anon": ("skip_signature",), "retries": ()},
    "http": {"headers": (), "retries": ()},
}
_KINDS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "http": "http", "https": "http"}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_RETRIES = 10  # with obstore's backoff, this outlasts an outage of some seconds
_CLIENT: Any = {"allow_http": True, "timeout": "10m", "read_timeout": "2m"}


@dataclass(frozen=True)
class Connection:
    """Pickles with its credentials, for the workers, but keeps them out of its `repr`."""

    scheme: str
    host: str
    options: tuple[tuple[str, Any], ...] = field(repr=False)
    given: Any = field(default=None, repr=False, compare=False)  # the caller's own obstore store

    @property
    def kind(self) -> str:
        return _KINDS.get(self.scheme, self.scheme)

    @property
    def store(self) -> Any:
        return _open_store(self) if self.given is None else self.given

    def scrubbed(self, text: str) -> str:
        options = dict(self.options)
        secrets = [options.get(name) for name in ("key", "secret", "token", "query")]
        secrets += [value for _, value in options.get("headers", ())]
        secrets += map(os.environ.get, _SECRET_VARIABLES)
        text = re.sub(r"(?<=://)[^/\s]*@", "", re.sub(r"(://[^\s?]*)\?\S*", r"\1", text))
        for secret in filter(None, secrets):
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


def connection_of(store: Any) -> tuple[Connection, str] | None:
    """Return the connection for an obstore store's whole bucket, and the store's path in it."""
    kind = type(store)
    if kind.__name__ not in ("S3Store", "GCSStore", "AzureStore", "HTTPStore"):
        return None
    _, options = store.__getnewargs_ex__()
    if kind.__name__ == "HTTPStore":
        connection, path = parse_url(store.url, None)
        query = dict(connection.options)["query"]
        root = f"{connection.scheme}://{connection.host}{query and f'?{query}'}"
        return replace(connection, given=kind(root, **options)), path
    # The work folder lies beside the target, which is outside the store's prefix.
    path, config = options.pop("prefix", None) or "", store.config
    scheme = {"S3Store": "s3", "GCSStore": "gs", "AzureStore": "az"}[kind.__name__]
    bucket = config.get("bucket") or config.get("container_name", "")
    secrets = tuple([(key, config[key]) for key in config if re.search("key|token|secret", key)])
    return Connection(scheme, bucket, (("headers", secrets),), kind(**options)), path.strip("/")


def parse_url(url: str, storage_options: StorageOptions) -> tuple[Connection, str]:
    """Return the connection for a URL, and the path on it."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in _KINDS:
        raise ValueError(f"{scheme}:// is not supported: use a path, s3://, gs:// or https://")
    options = _checked_options(scheme, storage_options or {})
    if _KINDS[scheme] == "http":
        rest, _, options["query"] = rest.partition("#")[0].partition("?")
    host, _, path = rest.partition("/")
    login, _, host = host.rpartition("@")
    if not host:
        raise ValueError(f"the {scheme}:// URL names no host or bucket")
    if login and _KINDS[scheme] != "http":
        raise ValueError(f"give the credentials for {scheme}:// as storage_options, not in the URL")
    if login:
        basic = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        options["headers"] = (*options.get("headers", ()), ("Authorization", f"Basic {basic}"))
    if _KINDS[scheme] == "http":
        path = urllib.parse.unquote(path)
    path = "/".join(part for part in path.split("/") if part)
    return Connection(scheme, host, tuple(sorted(options.items()))), path


def _checked_options(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under our names. Another kind of store's options are ignored."""
    if not isinstance(given, Mapping) or not isinstance(given.get("client_kwargs") or {}, Mapping):
        raise TypeError("storage_options, and client_kwargs in it, must be a dict")
    given = {**(given.get("client_kwargs") or {}), **given}
    given.pop("client_kwargs", None)
    ours = _OPTIONS[_KINDS[scheme]]
    names = {alias: name for name, aliases in ours.items() for alias in (name, *aliases)}
    known = {a for kind in _OPTIONS.values() for n, more in kind.items() for a in (n, *more)}
    options: dict[str, Any] = {}
    for alias, value in given.items():
        if alias not in known:
            raise ValueError(
                f"storage_options has no option {alias!r} for {scheme}://; "
                f"there are {', '.join(ours)}"
            )
        if alias in names and value is not None:
            options[names[alias]] = _checked_value(names[alias], value)
    if ("key" in options) != ("secret" in options):
        raise ValueError("storage_options needs both key and secret, or neither")
    return options


def _checked_value(name: str, value: Any) -> Any:
    if name in ("anon", "requester_pays"):
        return str(value).lower() in ("true", "1", "yes")
    if name == "retries" and str(value).isdecimal():
        return int(value)
    if name == "headers" and isinstance(value, Mapping):
        return tuple((str(key), str(text)) for key, text in value.items())
    if name not in ("retries", "headers") and isinstance(value, str | os.PathLike):
        value = os.fspath(value).strip()
        if name == "endpoint_url" and not re.match(r"https?://[^\s/]", value):
            raise ValueError("the endpoint_url in storage_options must start with http(s)://")
        return value
    expected = {"retries": "a whole number", "headers": "a dict"}.get(name, "a string")
    raise TypeError(f"the {name} in storage_options must be {expected}")


@functools.lru_cache(maxsize=32)
def _open_store(connection: Connection) -> Any:
    from obstore import store

    options = dict(connection.options)
    common: Any = {
        "client_options": _CLIENT,
        "retry_config": {
            "max_retries": options.get("retries", _RETRIES),
            "retry_timeout": datetime.timedelta(minutes=3),
            "backoff": {
                "init_backoff": datetime.timedelta(seconds=0.1),
                "max_backoff": datetime.timedelta(seconds=15),
                "base": 3,
            },
        },
    }
    if connection.kind == "s3":
        return store.S3Store(connection.host, **_s3_settings(options), **common)
    if connection.kind == "gs":
        token = options.get("token", "google_default")
        if options.get("anon") or token == "anon":
            common["skip_signature"] = True
        elif token not in ("google_default", "cloud"):
            common["application_credentials"] = os.path.expanduser(token)
        return store.GCSStore(connection.host, **common)
    common["client_options"] = {**_CLIENT, "default_headers": dict(options.get("headers", ()))}
    query = options["query"] and f"?{options['query']}"
    return store.HTTPStore(f"{connection.scheme}://{connection.host}{query}", **common)


def _s3_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """obstore itself reads the environment and asks the machine's role, but knows no profiles."""
    settings: dict[str, Any] = {}
    if options.get("anon"):
        settings["skip_signature"] = True
    elif "key" in options:
        # As a provider, so that a token in the environment is not mixed in.
        keys = options["key"], options["secret"], options.get("token")
        settings["credential_provider"] = lambda: _credential(*keys, None)
    elif "profile" in options or ("AWS_ACCESS_KEY_ID" not in os.environ and _has_profiles()):
        settings = _profile_settings(options.get("profile"))
    names = {"endpoint_url": "endpoint", "region": "region", "requester_pays": "request_payer"}
    settings.update({theirs: options[ours] for ours, theirs in names.items() if ours in options})
    return settings


def _has_profiles() -> bool:
    paths = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    return any(os.path.isfile(os.path.expanduser(path)) for path in paths)


def _profile_settings(profile: str | None) -> dict[str, Any]:
    import botocore.session

    session = botocore.session.Session(profile=profile)
    config, credentials = session.get_scoped_config(), session.get_credentials()
    if credentials is None:
        raise PermissionError("found no AWS credentials; for a public bucket, give anon=True")

    def provide() -> dict[str, Any]:
        keys = credentials.get_frozen_credentials()
        # botocore renews keys at least ten minutes before they expire.
        until = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=9)
        return _credential(keys.access_key, keys.secret_key, keys.token, until)

    settings: dict[str, Any] = {"credential_provider": provide}
    if "region" in config and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & os.environ.keys():
        settings["region"] = config["region"]
    if "endpoint_url" in config and "AWS_ENDPOINT_URL" not in os.environ:
        settings["endpoint"] = config["endpoint_url"]
    return settings


def _credential(key: str, secret: str, token: str | None, until: Any) -> dict[str, Any]:
    return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": until}
