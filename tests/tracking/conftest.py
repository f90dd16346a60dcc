import json

import pytest


@pytest.fixture
def wandb_server(wandb_server):
    """The mock, which here also answers with summaries and any key's rows, and can refuse rows or list only some."""
    server, plain_query = wandb_server, wandb_server.query
    server.refusal = None  # the status with which it answers a run's rows
    server.lists = lambda row: True

    def query(name, given):
        answer, run = plain_query(name, given), server.runs.get(given.get("name"))
        if run and name == "RunResumeStatus":
            answer["model"]["bucket"]["summaryMetrics"] = json.dumps(run.summary)
        if run and name in ("Run", "RunSampledHistory"):
            answer["project"]["run"]["summaryMetrics"] = json.dumps(run.summary)
        if run and name == "RunSampledHistory":
            (spec,) = map(json.loads, given["specs"])
            rows = [row for row in run.history if set(spec["keys"]) <= set(row) and server.lists(row)]
            answer["project"]["run"]["sampledHistory"] = [[{key: row[key] for key in spec["keys"]} for row in rows]]
        return answer

    class Handler(server.RequestHandlerClass):
        def do_POST(self):
            if server.refusal and self.path.endswith("/file_stream"):
                self._body()
                self._reply({"error": "refused"}, status=server.refusal)
            else:
                super().do_POST()

    server.query, server.RequestHandlerClass = query, Handler
    return server
