"""The settings of a `Communicator`. binding/options.cc reads them."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field that is not None replaces its WIGWAG_* variable. Times are in seconds."""

    transport: Literal["auto", "shm", "tcp", "verbs"] | None = None
    algorithm: str | None = None
    reproducible: bool | None = None
    timeout: float | timedelta | None = None
    link_timeout: float | timedelta | None = None
    stall_warning: float | timedelta | None = None
    memory_limit: int | None = None
    log: Literal["off", "warn", "error", "info", "debug"] | None = None
    network_interface: str | None = None
    rdma_devices: str | None = None
    rdma_traffic_class: int | None = None
    rdma_service_level: int | None = None
    rdma_pkey_index: int | None = None
    ports: tuple[int, int] | None = None
    advertise: str | None = None
    host_id: str | None = None
    secret: str | None = field(default=None, repr=False)
    tls_certificate: str | None = None
    tls_key: str | None = None
    tls_authority: str | None = None
    exact_receives: bool | None = None
    """Makes a message that is shorter than its receive a `MismatchError`. It has no variable."""
    process_vm_readv: bool | None = None
