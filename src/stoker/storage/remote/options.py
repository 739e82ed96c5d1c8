"""Turns `storage_options`, in obstore's spelling or in fsspec's, into the arguments of an obstore client."""

from __future__ import annotations

import base64
import json
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from stoker.extras import need
from stoker.storage.remote.faults import Fault, Kind
from stoker.storage.urls import Parts

Config = dict[str, Any]

# The whole time-out would cover the body, and so punish a slow link. That for each read finds a stall.
_CLIENT = {"timeout": "1h", "read_timeout": "10s", "connect_timeout": "5s", "pool_idle_timeout": "15s"}
_CLIENT_NAMES = (*_CLIENT, "allow_http", "allow_invalid_certificates", "proxy_url", "root_certificate", "user_agent")
# They tune the buffers, caches and pools of fsspec's clients, and decide neither what is read nor as whom.
_TUNING = re.compile(
    r"(default_)?(block_?size|cache_type|fill_cache)|cache_(timeout|regions)|(use_listings|skip_instance)_cache"
    r"|listings_expiry_time|max_(concurrency|paths|pool_connections)|asynchronous|retries|tcp_keepalive|consistency"
)
_GROUPS = ("config", "config_kwargs", "client_kwargs")
_S3_NAMES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "username": "access_key_id",
    "password": "secret_access_key",
    "token": "session_token",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "profile_name": "profile",
    "requester_pays": "request_payer",
}
_CONNECTION_STRING = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
_AWS_SOURCES = (
    "ACCESS_KEY_ID",
    "WEB_IDENTITY_TOKEN_FILE",
    "CONTAINER_CREDENTIALS_RELATIVE_URI",
    "CONTAINER_CREDENTIALS_FULL_URI",
)


def arguments(service: str, parts: Parts, options: Mapping[str, Any]) -> Config:
    """`service` is "s3", "gs", "az" or "http"."""
    config = _flattened(options)
    client = _CLIENT | config.pop("client_options", {})
    client |= {name: config.pop(name) for name in _CLIENT_NAMES if name in config}
    client |= {name: timedelta(seconds=client[name]) for name in _CLIENT if isinstance(client[name], int | float)}
    if (verify := config.pop("verify", True)) is False:
        client["allow_invalid_certificates"] = True
    elif verify is not True:
        client["root_certificate"] = Path(verify).read_bytes()
    if headers := config.pop("headers", None):
        client["default_headers"] = dict(headers)
    if config.pop("anon", False):
        config["skip_signature"] = True
    if service == "http":
        if parts.user:
            login = base64.b64encode(unquote(parts.user + ":" * (":" not in parts.user)).encode()).decode()
            client["default_headers"] = {"Authorization": f"Basic {login}", **client.get("default_headers", {})}
        # Options meant for a bucket do no harm, since one list of paths may name both.
        return {"client_options": {"allow_http": True} | client}
    if parts.user or (parts.query and service != "az"):
        raise Fault(Kind.OTHER, "a login or a query string has no meaning in this URL").error(parts, "used")
    config = {"s3": _for_s3, "gs": _for_gs, "az": _for_az}[service](config, parts)
    # Naming a plain http endpoint is consent to it.
    if any(str(config.get(name)).startswith("http://") for name in ("endpoint", "base_url")):
        client.setdefault("allow_http", True)
    return {"client_options": client} | config


def _flattened(options: Mapping[str, Any]) -> Config:
    given = {name: value for group in _GROUPS for name, value in (options.get(group) or {}).items()} | dict(options)
    config = {str(name).lower().removeprefix("aws_"): value for name, value in given.items() if value is not None}
    unused = (*_GROUPS, "retry_config")
    return {name: value for name, value in config.items() if name not in unused and not _TUNING.fullmatch(name)}


def _for_s3(config: Config, parts: Parts) -> Config:
    config = {_S3_NAMES.get(name, name): value for name, value in config.items()}
    config.pop("use_ssl", None)  # An endpoint's own scheme decides, as it does for boto3.
    if config.get("signature_version") == "s3v4":  # obstore knows no other.
        del config["signature_version"]
    if config.get("s3") in ({"addressing_style": "path"}, {"addressing_style": "auto"}):  # obstore's own way
        del config["s3"]
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if endpoint := next(filter(None, map(os.environ.get, names)), None):
        config.setdefault("endpoint", endpoint)
    profile = config.pop("profile", None)
    sources = (*_AWS_SOURCES, "SKIP_SIGNATURE")
    if "credential_provider" in config or any(config.get(name.lower()) for name in sources):
        return config
    if not profile and any(os.environ.get(f"AWS_{name}") for name in sources):
        return config
    if profile or _has_aws_files():
        return _from_profile(profile, config, parts)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":  # obstore would ask all the same.
        raise _no_credentials(parts)
    return config


def _has_aws_files() -> bool:
    files = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
    return any(os.path.isfile(os.path.expanduser(os.environ.get(name, usual))) for name, usual in files.items())


def _from_profile(profile: str | None, config: Config, parts: Parts) -> Config:
    """obstore reads no profiles, so boto3 finds the credentials, and renews those that expire."""
    session = need("boto3", "cloud", "Reading AWS profiles").Session(profile_name=profile)
    if session.get_credentials() is None:
        raise _no_credentials(parts)
    provider = need("obstore.auth.boto3", "cloud", "Reading AWS profiles").Boto3CredentialProvider
    found = {"credential_provider": provider(session, ttl=timedelta(minutes=9))}  # It renews 10 minutes ahead.
    if endpoint := session._session.get_scoped_config().get("endpoint_url"):
        found["endpoint"] = endpoint
    return found | config


def _no_credentials(parts: Parts) -> Exception:
    return Fault(Kind.NO_CREDENTIALS, "no credentials were found").error(parts, "reached")


def _for_gs(config: Config, parts: Parts) -> Config:
    for name in ("project", "access"):  # gcsfs needs them only to list buckets and to write.
        config.pop(name, None)
    for name in ("endpoint_url", "endpoint"):
        if name in config:
            config["base_url"] = config.pop(name)
    if "base_url" not in config and (host := os.environ.get("STORAGE_EMULATOR_HOST")):
        config = {"base_url": host if "://" in host else f"http://{host}", "skip_signature": True} | config
    token = config.pop("token", "google_default")
    if token == "anon":
        config["skip_signature"] = True
    elif isinstance(token, Mapping):
        config["service_account_key"] = json.dumps(dict(token))
    elif not isinstance(token, str | os.PathLike) or token in ("cache", "browser"):
        cause = "token must be a key, its file or an access token; others go in obstore's credential_provider"
        raise Fault(Kind.OTHER, cause).error(parts, "reached")
    elif token not in ("google_default", "cloud"):
        # A file that is missing must not be sent as a token.
        is_file = not isinstance(token, str) or token.endswith(".json") or os.path.isfile(token)
        config |= {"application_credentials": os.path.expanduser(token)} if is_file else {"bearer_token": token}
    return config


def _for_az(config: Config, parts: Parts) -> Config:
    usual = None if config else os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    text = config.pop("connection_string", usual)
    terms = dict(term.partition("=")[::2] for term in (text or "").split(";"))
    found = {ours: terms[theirs] for theirs, ours in _CONNECTION_STRING.items() if theirs in terms}
    return found | ({"sas_key": parts.query} if parts.query else {}) | config
