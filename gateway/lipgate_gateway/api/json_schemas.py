"""JSON schemas of the operations, under public names that do not depend on the class names."""

from typing import Any

import msgspec

from lipgate_gateway import comdet
from lipgate_gateway.api import models
from lipgate_gateway.api.operations import OPERATIONS
from lipgate_gateway.storage.audit_log import AuditRecord

type JsonSchema = dict[str, Any]

# Clients generate code from these names, so they must not change. Every request and reply type needs an entry.
SCHEMA_NAMES: dict[type, str] = {
    models.ApiRequest: "Request",
    models.AuditLogRequest: "Search",
    models.CommandResult: "Done",
    models.DeviceDetails: "Dossier",
    models.DeviceList: "Fleet",
    models.DeviceListRequest: "Filter",
    models.DeviceRequest: "Named",
    models.DeviceRow: "Row",
    models.DeviceSpec: "Newcomer",
    models.EnrolRequest: "Enrolment",
    models.GatewayStatus: "Status",
    models.GrantRequest: "Grant",
    models.KeyFilesRequest: "Names",
    models.MoveRequest: "Move",
    models.QuarantineRequest: "Reasoned",
    models.ReadingsRequest: "History",
    models.RevokeRequest: "Revocation",
    models.StoredReading: "Reading",
    AuditRecord: "Entry",
    comdet.Details: "Details",
    comdet.ReadingView: "ReadingView",
    comdet.WitnessView: "WitnessView",
}


def build_json_schemas(ref_template: str) -> tuple[dict[str, tuple[JsonSchema, JsonSchema]], dict[str, JsonSchema]]:
    """Return the request and reply schemas by operation name, and the components that they refer to by schema name.

    `ref_template` formats a `$ref`, as in "#/components/schemas/{name}".
    """
    public_names = {model.__name__: public_name for model, public_name in SCHEMA_NAMES.items()}

    def rewrite_refs(value: Any) -> Any:
        match value:
            case dict():
                return {
                    key: ref_template.format(name=public_names[item]) if key == "$ref" else rewrite_refs(item)
                    for key, item in value.items()
                }
            case list():
                return [rewrite_refs(item) for item in value]
        return value

    schemas_by_operation = {}
    components = {}
    for name, operation in OPERATIONS.items():
        (request_schema, reply_schema), referenced = msgspec.json.schema_components(
            [operation.request_type, operation.reply_type], ref_template="{name}"
        )
        schemas_by_operation[name] = (rewrite_refs(request_schema), rewrite_refs(reply_schema))
        for class_name, schema in referenced.items():
            components[public_names[class_name]] = rewrite_refs(schema) | {"title": public_names[class_name]}
    return schemas_by_operation, components
