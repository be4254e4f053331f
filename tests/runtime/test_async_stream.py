"""The bridge from the runtime's threads to an event loop."""

import asyncio

from omni_core.runtime.async_stream import _LoopListener


def test_the_changes_of_many_streams_wake_their_loop_once(monkeypatch):
    async def main():
        loop, wake_ups = asyncio.get_running_loop(), []
        schedule = loop.call_soon_threadsafe
        monkeypatch.setattr(
            loop, "call_soon_threadsafe", lambda call: wake_ups.append(schedule(call))
        )
        idle, *listeners = [_LoopListener() for _ in range(65)]
        never = idle.next_change()
        for step in (1, 2):
            listeners[0].next_change().cancel()
            readers = [listener.next_change() for listener in listeners]
            for listener in listeners:
                listener.note_change()
            for listener in listeners:
                listener.wake()
            await asyncio.gather(*readers)
            assert len(wake_ups) == step
        assert not never.done()
        monkeypatch.undo()

    asyncio.run(main())
