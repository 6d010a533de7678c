# A few of the operations in docs/rest.md, in the form of an OpenAPI file.
paths:
  /cluster/version:
    get: {responses: {200: {schema: {type: string}}}}
  /cluster/operations:
    get: {responses: {}}
  /cluster/nodes/{name}/operations/{operation}:
    post: {responses: {202: {}}}
  /jobs:
    get: {responses: {200: {schema: {type: array, items: {$ref: "#/definitions/Row"}}}}}
  /jobs/jobFile:
    post: {responses: {200: {schema: {type: integer}}}}
  /jobs/{jobId}:
    get: {responses: {200: {schema: {$ref: "#/definitions/Pairs"}}}}
  /jobs/{jobId}/envVariables:
    get: {responses: {200: {schema: {$ref: "#/definitions/Pairs"}}}}
  /jobs/{jobId}/tasks:
    post: {responses: {200: {schema: {type: integer}}}}
  /jobs/{jobId}/finish:
    post: {responses: {204: {}}}
  /jobs/{jobId}/tasks/{taskId}/requeue:
    post: {responses: {204: {}}}
definitions:
  Pair: {type: object, properties: {Name: {type: string}, Value: {type: string}}}
  Pairs: {type: array, items: {$ref: "#/definitions/Pair"}}
  Row: {type: object, properties: {Properties: {$ref: "#/definitions/Pairs"}}}
