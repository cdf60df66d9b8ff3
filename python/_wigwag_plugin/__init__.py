"""The entry points through which torch finds the backend with no import.

Every `import torch` in this environment loads this module, so it imports nothing until it must.
"""

import os


def register() -> None:
    """Called by torch 2.14 and later when a program first asks for the name."""
    from wigwag._backend import register

    register()


def register_on_import() -> None:
    """Called at the end of `import torch`, which would fail for everyone if this raised."""
    try:
        import torch.distributed as dist

        if not dist.is_available():
            return
        if os.environ.get("WIGWAG_REPLACE"):
            from wigwag._replace import install

            install()
        if not hasattr(dist.Backend, "_ensure_backend_registered"):
            register()
    except Exception as error:
        import warnings

        warnings.warn(f"the wigwag backend could not be registered: {error!r}", stacklevel=1)
