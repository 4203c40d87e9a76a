"""Every setting: each is a flag of `kernelserve serve` and a KERNELSERVE_* variable."""

from __future__ import annotations

from pathlib import Path

from pydantic import ByteSize, Field
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB = 1 << 20
GIB = 1 << 30


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KERNELSERVE_", env_ignore_empty=True)

    host: str = Field("127.0.0.1", description="Address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 picks a free one")
    threads: int | None = Field(
        None, ge=1, le=1024, description="Kernel threads; by default the CPUs this process may use"
    )
    batching: bool = Field(True, description="Merge waiting calls that share resident weights")

    models: Path | None = Field(None, description="Folder of model folders")
    warmup: Path | None = Field(None, description="JSON file of plans to build at start-up")
    data_dir: Path | None = Field(None, description="Folder for checkpoints of the variables")
    checkpoint_interval: float = Field(
        60, ge=0, description="Seconds between checkpoints; 0 turns the timer off"
    )
    variables: bool = Field(True, description="Hold variables; turn off on stateless replicas")

    cache_entries: int = Field(2048, ge=1, description="Most plans in the cache")
    cache_bytes: ByteSize = Field(ByteSize(512 * MIB), ge=1, description="Most memory for plans")
    pack_bytes: ByteSize = Field(ByteSize(4 * GIB), description="Most memory for packed weights")

    max_store_bytes: ByteSize = Field(ByteSize(4 * GIB), description="All resident tensors")
    max_request_bytes: ByteSize = Field(
        ByteSize(2 * GIB), description="Memory for a request's results and intermediates"
    )
    max_request_work: float = Field(1e13, gt=0, description="Operations in one request")
    max_rank: int = Field(16, ge=1, le=32, description="Dimensions of a tensor")
    max_list_inputs: int = Field(1024, ge=1, description="Tensors in a list input such as xs")
    max_steps: int = Field(4096, ge=1, description="Steps in a program")
    max_queue: int = Field(64, ge=1, description="Requests waiting for the compute thread")
