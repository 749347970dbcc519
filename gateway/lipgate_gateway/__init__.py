"""The gateway: device registry, ComDet base station, audio gate, storage and dashboard.

`daemon` connects `mqtt`, `api`, `dashboard` and `integrations` to a `runtime`, which joins `core` to `storage`.
"""
