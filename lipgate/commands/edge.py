"""`lipgate edge`: run an appliance."""

import argparse
import json

from lipgate.commands._appliance_options import add_appliance_arguments, load_edge_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_appliance_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print each event as a line of JSON")
    parser.add_argument("--check", action="store_true", help="validate the configuration and the key, and exit")
    parser.add_argument("--kiosk-url", action="store_true", help="print the URL for a kiosk browser, and exit")


def run_command(args: argparse.Namespace) -> None:
    from lipgate_link.keys import Bundle

    settings = load_edge_settings(args)
    bundle = Bundle.load(settings.key_file).require_kind("appliance")
    if args.check:
        return
    if args.kiosk_url:
        from lipgate_edge.devices.browser import Browser
        from lipgate_edge.runtime.kiosk import create_kiosk_server

        print(create_kiosk_server(settings.kiosk, bundle, Browser()).url)
        return

    from lipgate_edge.runtime.launcher import launch_appliance
    from lipgate_service.logging_setup import configure_logging

    def print_event(event: object) -> None:
        if args.json:
            print(json.dumps(event), flush=True)

    configure_logging(settings.log)
    launch_appliance(settings, bundle, on_event=print_event)
