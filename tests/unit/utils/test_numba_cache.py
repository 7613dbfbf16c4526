import errno

import numba
import pytest
from numba.core import caching

from sae.utils.numba_cache import jit_with_cache


def increment(value):
    return value + 1


@pytest.fixture(autouse=True)
def use_empty_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def test_jit_with_cache_reuses_compiled_code():
    jit_with_cache(increment)(1)
    dispatcher = jit_with_cache(increment)

    assert dispatcher(1) == 2
    assert sum(dispatcher.stats.cache_hits.values()) == 1


@pytest.mark.parametrize(
    "owner, method_name, error_number",
    [
        (caching._CacheLocator, "ensure_cache_path", errno.EROFS),
        (caching.IndexDataCacheFile, "save", errno.ENOSPC),
        (caching.IndexDataCacheFile, "load", errno.EACCES),
    ],
)
def test_jit_with_cache_compiles_when_cache_is_unusable(owner, method_name, error_number, monkeypatch):
    def raise_os_error(*arguments):
        raise OSError(error_number, "simulated")

    monkeypatch.setattr(owner, method_name, raise_os_error)

    assert jit_with_cache(increment)(1) == 2
