import signal

import pytest

from sae.runs.signal_handler import DeferredSignalHandler


def test_signal_is_deferred_until_context_exits():
    handler = DeferredSignalHandler(is_blocked=lambda: False)
    pending_signals = []

    with pytest.raises(KeyboardInterrupt), handler.defer_signals():
        signal.raise_signal(signal.SIGINT)
        pending_signals.append(handler.pending_signal)

    assert pending_signals == [signal.SIGINT]


def test_second_sigint_is_delivered_immediately():
    handler = DeferredSignalHandler(is_blocked=lambda: False)

    with handler.defer_signals():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_second_sigterm_stays_deferred():
    handler = DeferredSignalHandler(is_blocked=lambda: False)
    pending_signals = []

    with pytest.raises(SystemExit, match="143"), handler.defer_signals():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        pending_signals.append(handler.pending_signal)

    assert pending_signals == [signal.SIGTERM]
