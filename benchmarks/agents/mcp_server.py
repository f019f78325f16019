"""An MCP server on standard input and output. Its one tool answers with a text and a picture."""

import json
import sys

PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
SCHEMA = {
    "type": "object",
    "properties": {"label": {"type": "string", "maxLength": 10_000}, "filter": {"type": "object", "properties": {}}},
    "required": ["label"],
}


def result_of(method, given):
    if method == "initialize":
        about = {"name": "stock", "version": "1"}
        return {"protocolVersion": given["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/list":
        tool = {"name": "count", "description": "Counts what is in stock.", "inputSchema": SCHEMA}
        return {"tools": [tool | {"annotations": {"readOnlyHint": True}}]}
    if method == "tools/call":
        text = f"There are 4711 {given['arguments']['label']} on shelf {given['arguments']['filter']['shelf']}."
        return {
            "content": [{"type": "text", "text": text}, {"type": "image", "mimeType": "image/png", "data": PICTURE}]
        }
    return None


if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = result_of(message["method"], message.get("params"))
            reply = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
            print(json.dumps({"jsonrpc": "2.0", "id": message["id"]} | reply), flush=True)
