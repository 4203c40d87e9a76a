"""Every setting: each is a flag of `kernelserve serve` and a KERNELSERVE_* variable."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB = 1 << 20
GIB = 1 << 30
DEFAULT_DATA_DIR = Path("kernelserve-data")

# Unless they are set, these follow max_memory. Their defaults here give their proportions.
DERIVED = frozenset(
    {
        "cache_bytes",
        "pack_bytes",
        "max_body_bytes",
        "max_in_flight_bytes",
        "max_list_entries",
        "max_store_bytes",
        "max_request_bytes",
        "max_state_bytes",
    }
)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="KERNELSERVE_", env_ignore_empty=True, allow_inf_nan=False
    )

    host: str = Field("127.0.0.1", description="Address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 picks a free one")
    uds: Path | None = Field(None, description="Unix socket to listen on as well")
    threads: int | None = Field(
        None, ge=1, le=1024, description="Kernel threads; by default the CPUs this process may use"
    )
    lanes: int | None = Field(
        None,
        ge=1,
        description="Thread pools that run calls side by side; by default one for every 8 threads",
    )
    batching: bool = Field(
        True, description="Dynamic batching of waiting calls that share resident weights"
    )
    busy_poll_us: int = Field(
        400, ge=0, le=10_000, description="Microseconds to busy-poll for a caller's next request"
    )

    api_key: SecretStr | None = Field(None, description="Key that callers must send")
    allow_no_key: bool = Field(False, description="Serve beyond loopback without a key")
    allowed_hosts: str = Field(
        "", description="Domain names that a server without a key answers to, separated by commas"
    )
    tls_cert: Path | None = Field(None, description="PEM certificate chain; turns TLS on")
    tls_key: Path | None = Field(None, description="PEM private key, unless it is in the chain")

    models: Path | None = Field(
        None, description="An ONNX file, a model's folder, a folder of models, or hf://OWNER/NAME"
    )
    precision: Literal["float32", "bfloat16", "int8"] | None = Field(
        None, description="float32, bfloat16 or int8, for each of --models that sets none itself"
    )
    pooling: Literal["mean", "cls", "last"] | None = Field(
        None, description="mean, cls or last, for the embeddings of each model that sets none"
    )
    reload_interval: float = Field(
        0, ge=0, description="Seconds between looks at --models for changes; 0 turns the timer off"
    )
    warmup: Path | None = Field(None, description="JSON file of plans to build at start-up")
    data_dir: Path | None = Field(
        DEFAULT_DATA_DIR, description="Folder for checkpoints of the variables"
    )
    checkpoint_interval: float = Field(
        60, ge=0, description="Seconds between checkpoints; 0 turns the timer off"
    )
    variables: bool = Field(True, description="Hold variables; turn off on stateless replicas")

    max_memory: ByteSize | None = Field(
        None,
        ge=64 * MIB,
        description="Memory for the whole server; by default the cgroup's limit or the machine's",
    )
    cache_entries: int = Field(2048, ge=1, description="Most plans in the cache")
    cache_bytes: ByteSize = Field(
        ByteSize(512 * MIB), ge=1, description="Most memory for plans and their graphs"
    )
    pack_bytes: ByteSize = Field(ByteSize(4 * GIB), description="Most memory for packed weights")

    max_body_bytes: ByteSize = Field(
        ByteSize(256 * MIB), ge=1, description="A request's body, also once decompressed"
    )
    max_in_flight_bytes: ByteSize = Field(
        ByteSize(2 * GIB), ge=1, description="Bodies and replies held at one time"
    )
    max_nesting: int = Field(32, ge=8, le=128, description="Depth of lists and maps in a body")
    max_list_entries: int = Field(
        4 * MIB, ge=1, description="Entries in all the lists and maps of a body"
    )
    max_store_bytes: ByteSize = Field(ByteSize(4 * GIB), description="All resident tensors")
    max_request_bytes: ByteSize = Field(
        ByteSize(2 * GIB), description="Memory for a request's results and intermediates"
    )
    max_state_bytes: ByteSize = Field(
        ByteSize(4 * GIB), description="All sequences' state and generations' key-value caches"
    )
    max_request_work: float = Field(1e13, gt=0, description="Operations in one request")
    max_rank: int = Field(16, ge=1, le=32, description="Dimensions of a tensor")
    max_list_inputs: int = Field(1024, ge=1, description="Tensors in a list input such as xs")
    max_steps: int = Field(4096, ge=1, description="Steps in a program")
    max_queue: int = Field(64, ge=1, description="Requests waiting for their turn")

    io_timeout: float = Field(15, gt=0, description="Seconds an upload or a download may stall")
    sequence_timeout: float = Field(300, gt=0, description="Seconds a sequence may be idle")
    keep_alive_timeout: float = Field(75, gt=0, description="Seconds a connection may be idle")
    drain_delay: float = Field(
        0, ge=0, description="Seconds to keep taking work after SIGTERM has failed readiness"
    )
    drain_timeout: float = Field(
        25, ge=0, description="Seconds that accepted work then has to finish"
    )

    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="Least severity that is logged"
    )
    log_format: Literal["auto", "json", "text"] = Field(
        "auto", description="auto is text on a terminal and JSON elsewhere"
    )
    access_log: bool = Field(False, description="Log successful requests too")

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, port: object) -> object:
        # Kubernetes sets KERNELSERVE_PORT=tcp://... in every pod near a Service named kernelserve.
        is_link = isinstance(port, str) and port.startswith("tcp://")
        return cls.model_fields["port"].default if is_link else port

    @field_validator("data_dir", mode="before")
    @classmethod
    def _turn_off(cls, folder: object) -> object:
        return None if str(folder).lower() == "false" else folder

    @field_validator("api_key")
    @classmethod
    def _fit_for_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        text = key.get_secret_value().strip()  # a key read from a file ends in a newline
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("must be printable ASCII, and not empty")
        return SecretStr(text)

    def limits(self) -> dict[str, float]:
        """The settings that bound what callers may ask."""
        return {
            name: value
            for name, value in self
            if name.startswith("max_") or name.endswith(("_bytes", "_entries", "_timeout"))
        }
