"""Runs Home Assistant's core and its MQTT integration. Each line of stdin is a JSON request, answered on stdout.

Usage: python home_assistant_process.py CONFIG_DIRECTORY
"""

import asyncio
import json
import logging
import sys
from logging.handlers import BufferingHandler

from homeassistant import bootstrap, config_entries, core, loader
from homeassistant.setup import async_setup_component


async def add_mqtt_integration(hass, form):
    """Submit `form` as the user interface does, and return the form's errors."""
    flows = hass.config_entries.flow
    step = await flows.async_init("mqtt", context={"source": "user"})
    for user_input in {"next_step_id": "broker"}, form:
        step = await flows.async_configure(step["flow_id"], user_input)
    if errors := step.get("errors"):
        flows.async_abort(step["flow_id"])
    return errors


async def serve_requests(config_directory):
    log_buffer = BufferingHandler(capacity=sys.maxsize)
    logging.basicConfig(level=logging.WARNING, handlers=[log_buffer, logging.StreamHandler()])
    hass = core.HomeAssistant(config_directory)
    hass.config.skip_pip = True
    hass.config.components.update(["http", "file_upload"])  # marked as loaded, so that no web server starts
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    assert await async_setup_component(hass, "mqtt", {})
    await hass.async_start()
    while line := await asyncio.to_thread(sys.stdin.readline):
        match json.loads(line):
            case ["add_mqtt", form]:
                reply = await add_mqtt_integration(hass, form)
            case ["get_states"]:
                reply = {state.name: state.state for state in hass.states.async_all()}
            case ["pop_warnings"]:
                reply = [record.getMessage() for record in log_buffer.buffer]
                log_buffer.flush()
        print(json.dumps(reply), flush=True)
    await hass.async_stop()


if __name__ == "__main__":
    asyncio.run(serve_requests(sys.argv[1]))
