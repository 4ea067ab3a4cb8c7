# openapi.py adds the version, the bodies of requests, and the errors of each route.
openapi: 3.1.0
info:
  title: pdloop
  description: OpenAI's and Anthropic's APIs on a disaggregated prefill/decode cluster.
security: [{bearer: []}, {apiKey: []}, {}]

paths:
  /v1/completions:
    post:
      summary: Complete one prompt or several.
      responses:
        "200":
          description: The completions, or with `stream` an event for each token.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Completion"}}
            text/event-stream: {}
  /v1/chat/completions:
    post:
      summary: Reply to a chat.
      responses:
        "200":
          description: The replies, or with `stream` an event for each token.
          content:
            application/json: {schema: {$ref: "#/components/schemas/ChatCompletion"}}
            text/event-stream: {}
  /v1/responses:
    post:
      summary: Make a response.
      responses:
        "200":
          description: The response, or with `stream` its events.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Response"}}
            text/event-stream: {}
  /v1/responses/{id}:
    get:
      summary: Give a stored response.
      parameters: &response_id [{name: id, in: path, required: true, schema: {type: string}}]
      responses:
        "200":
          description: The response, as it was when it ended.
          content: {application/json: {schema: {$ref: "#/components/schemas/Response"}}}
    delete:
      summary: Delete a stored response.
      parameters: *response_id
      responses:
        "200":
          description: It is deleted.
          content:
            application/json:
              schema:
                type: object
                required: [id, object, deleted]
                properties: {id: {type: string}, object: {const: response.deleted}, deleted: {const: true}}
  /v1/messages:
    post:
      summary: Make a message, in Anthropic's API.
      responses:
        "200":
          description: The message, or with `stream` its events.
          content:
            application/json: {schema: {$ref: "#/components/schemas/MessageReply"}}
            text/event-stream: {}
  /v1/messages/count_tokens:
    post:
      summary: Count the tokens of a request for a message.
      responses:
        "200":
          description: The length of its prompt.
          content:
            application/json:
              schema:
                type: object
                required: [input_tokens]
                properties: {input_tokens: &count {type: integer, minimum: 0}}
  /v1/models:
    get:
      summary: List the model under each of its names.
      responses:
        "200":
          description: The list.
          content:
            application/json:
              schema:
                type: object
                required: [object, data]
                properties:
                  object: {const: list}
                  data: {type: array, items: {$ref: "#/components/schemas/Model"}}
  /v1/models/{model}:
    get:
      summary: Describe the model.
      parameters: [{name: model, in: path, required: true, schema: &text {type: string}}]
      responses:
        "200":
          description: The model.
          content: {application/json: {schema: {$ref: "#/components/schemas/Model"}}}
  /tokenize:
    post:
      summary: Turn a prompt or a chat into tokens.
      responses:
        "200":
          description: The tokens.
          content:
            application/json:
              schema:
                type: object
                required: [count, max_model_len, tokens, token_strs]
                properties:
                  count: *count
                  max_model_len: *count
                  tokens: &counts {type: array, items: *count}
                  token_strs: {type: [array, "null"], items: *text}
  /detokenize:
    post:
      summary: Turn tokens into text.
      responses:
        "200":
          description: The text, with special tokens written out.
          content:
            application/json: {schema: {type: object, required: [prompt], properties: {prompt: *text}}}
  /tokenizer_info:
    get:
      summary: Describe the tokenizer.
      responses:
        "200":
          description: Its class, its chat template and its special tokens.
          content:
            application/json: {schema: {type: object, required: [tokenizer_class, chat_template]}}
  /health:
    get:
      summary: Tell whether requests can be served.
      responses: {"200": {$ref: "#/components/responses/Healthy"}}
  /health/live:
    get:
      summary: Tell that the router runs, also while it starts or drains.
      responses: {"200": {$ref: "#/components/responses/Healthy"}}
  /version:
    get:
      summary: Give the version of pdloop.
      responses:
        "200":
          description: The version.
          content:
            application/json: {schema: {type: object, required: [version], properties: {version: *text}}}
  /metrics:
    get:
      summary: Give the metrics.
      responses:
        "200": {description: The metrics in Prometheus's text format., content: {text/plain: {}}}
  /cluster:
    get:
      summary: Describe the cluster.
      responses: {"200": {$ref: "#/components/responses/Cluster"}}
  /cluster/explain:
    get:
      summary: Say what the cluster was short of in a recent period.
      parameters: [{name: seconds, in: query, schema: {type: number, minimum: 1, maximum: 900, default: 60}}]
      responses:
        "200":
          description: The verdict, and the measurements behind it.
          content:
            application/json:
              schema:
                type: object
                required: [short, verdict, advice, seconds, requests, mean_seconds, waiting_for]
                properties: {short: {enum: [prefill, decode, memory, link, router, null]}}
  /cluster/scale:
    post:
      summary: Change the number of workers. It needs the admin key, if there is one or there are several tenants.
      responses: {"200": {$ref: "#/components/responses/Cluster"}}
  /reset_prefix_cache:
    post:
      summary: Empty every worker's prefix cache. It needs the admin key, if there is one or there are several tenants.
      responses:
        "200":
          description: The caches are empty.
          content: &success
            application/json:
              schema: {type: object, required: [success], properties: {success: {const: true}}}
  /v1/load_lora_adapter:
    post:
      summary: Serve an adapter under a name. It needs the admin's rights.
      responses: {"200": {description: Every worker has the adapter., content: *success}}
  /v1/unload_lora_adapter:
    post:
      summary: Stop serving an adapter. It needs the admin's rights.
      responses: {"200": {description: No new request can name the adapter., content: *success}}
  /update_weights_from_disk:
    post:
      summary: Serve other weights of the same model. It needs the admin's rights.
      responses: {"200": {description: "The new `weight_version` is served.", content: *success}}
  /pause:
    post:
      summary: Make requests wait. It needs the admin's rights.
      parameters: [{name: mode, in: query, schema: {enum: [abort, wait, keep], default: abort}}]
      responses:
        "200":
          description: No request runs any more.
          content: &status {application/json: {schema: {type: object, required: [status]}}}
  /resume:
    post:
      summary: End a pause. It needs the admin's rights.
      responses: {"200": {description: Requests run again., content: *status}}
  /is_paused:
    get:
      summary: Tell whether the cluster has been paused.
      responses:
        "200":
          description: Whether it has.
          content: {application/json: {schema: {type: object, required: [is_paused]}}}
  /debug/trace:
    get:
      summary: Give the workers' recent steps. It needs the admin key, if there is one or there are several tenants.
      responses:
        "200":
          description: A trace for Perfetto.
          content: {application/json: {schema: {type: object, required: [traceEvents]}}}

components:
  securitySchemes:
    bearer: {type: http, scheme: bearer}
    apiKey: {type: apiKey, in: header, name: x-api-key}

  responses:
    Healthy:
      description: It is so.
      content:
        application/json: {schema: {type: object, required: [status], properties: {status: {const: ok}}}}
    Cluster:
      description: The settings in force, and the workers.
      content:
        application/json:
          schema:
            type: object
            required: [version, settings, routers, workers]
            properties:
              version: *text
              settings: {type: object}
              routers:
                type: array
                items: {type: object, required: [id, pid, state], properties: {id: *text, pid: *count, state: *text}}
              workers: {type: array, items: {$ref: "#/components/schemas/Worker"}}
    Error:
      description: The request was refused or has failed.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error:
                type: object
                required: [message, type, param, code]
                properties:
                  message: *text
                  type: *text
                  param: &optional_text {type: [string, "null"]}
                  code: *optional_text
    MessageError:
      description: The same, in Anthropic's shape.
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              type: {const: error}
              error: {type: object, required: [type, message], properties: {type: *text, message: *text}}

  schemas:
    Model:
      type: object
      required: [id, object, created, owned_by, max_model_len]
      properties: {id: *text, object: {const: model}, created: *count, owned_by: *text, max_model_len: *count,
                   loops: *count, has_exit_gate: {type: boolean}}
    Worker:
      type: object
      required: [id, role, host, pid, pids, state, requests, pages_used, pages_total, leases, tiers]
      properties:
        id: *text
        role: {enum: [prefill, decode, both]}
        host: *optional_text
        pid: {type: [integer, "null"]}
        pids: {type: array, items: {type: integer}}
        state: {enum: [starting, ready, silent, draining, down]}
        requests: *count
        pages_used: *count
        pages_total: *count
        leases: *count
        tiers:
          description: How full each tier of its cache is. Workers share a disk.
          type: object
          propertyNames: {enum: [pool, host, disk]}
          additionalProperties:
            type: object
            required: [used_bytes, max_bytes]
            properties: {used_bytes: *count, max_bytes: *count}
    Usage:
      type: object
      required: [prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details]
      properties:
        prompt_tokens: *count
        completion_tokens: *count
        total_tokens: *count
        prompt_tokens_details: {type: object, properties: {cached_tokens: *count}}
        completion_tokens_details: {type: object, properties: {reasoning_tokens: *count}}
    Run:
      description: How a choice ran.
      type: object
      required: [prefill, decode, transferred_tokens, loaded_tokens, resumes, seed, weight_version]
      properties:
        prefill: *text
        decode: *text
        transferred_tokens: *count
        loaded_tokens:
          description: The cached tokens that were first loaded into the pool, by their source.
          type: object
          required: [peer, host, disk]
          properties: {peer: *count, host: *count, disk: *count}
        resumes: *count
        weight_version: {type: string}
        weight_versions:
          type: array
          items: {type: object, properties: {version: {type: string}, first_token: *count}}
        adapter_hash: {type: string}
        seed: {type: integer}
    Completion:
      type: object
      required: &envelope_fields [id, object, created, model, choices, usage]
      properties:
        <<: &envelope {id: *text, created: *count, model: *text, usage: {$ref: "#/components/schemas/Usage"}}
        object: {const: text_completion}
        choices:
          type: array
          items:
            type: object
            required: [index, text, logprobs, finish_reason, pdloop]
            properties:
              <<: &choice
                index: *count
                finish_reason: {enum: [stop, length, tool_calls, abort]}
                token_ids: *counts
                exit_depths: *counts
                pdloop: {$ref: "#/components/schemas/Run"}
              text: *text
              prompt_token_ids: *counts
              prompt_exit_depths: {type: array, items: {type: [integer, "null"]}}
              logprobs:
                type: [object, "null"]
                required: [tokens, token_logprobs, top_logprobs, text_offset]
                properties:
                  tokens: {type: array, items: *text}
                  token_logprobs: {type: array, items: {type: [number, "null"]}}
                  top_logprobs:
                    {type: array, items: {type: [object, "null"], additionalProperties: {type: number}}}
                  text_offset: *counts
    TokenLogprob:
      type: object
      required: [token, bytes, logprob]
      properties:
        token: *text
        bytes: *counts
        logprob: {type: number}
        top_logprobs: {type: array, items: {type: object, required: [token, bytes, logprob]}}
    ChatCompletion:
      type: object
      required: *envelope_fields
      properties:
        <<: *envelope
        object: {const: chat.completion}
        prompt_token_ids: *counts
        choices:
          type: array
          items:
            type: object
            required: [index, message, logprobs, finish_reason, pdloop]
            properties:
              <<: *choice
              logprobs:
                type: [object, "null"]
                properties: {content: {type: array, items: {$ref: "#/components/schemas/TokenLogprob"}}}
              message:
                type: object
                required: [role, content]
                properties:
                  role: {const: assistant}
                  content: *optional_text
                  reasoning: *text
                  reasoning_content: *text
                  tool_calls:
                    type: array
                    items:
                      type: object
                      required: [id, type]
                      properties:
                        id: *text
                        type: {enum: [function, custom]}
                        function:
                          {type: object, required: [name, arguments], properties: {name: *text, arguments: *text}}
                        custom: {type: object, required: [name, input], properties: {name: *text, input: *text}}
    Response:
      type: object
      required: [id, object, created_at, model, status, output, usage]
      properties:
        id: *text
        object: {const: response}
        created_at: *count
        model: *text
        status: {enum: [completed, incomplete]}
        store: {type: boolean}
        previous_response_id: {type: [string, "null"]}
        incomplete_details: {type: [object, "null"], properties: {reason: {const: max_output_tokens}}}
        output:
          type: array
          items:
            type: object
            required: [type, id, status]
            properties:
              type: {enum: [message, reasoning, function_call, custom_tool_call]}
              id: *text
              status: {enum: [completed, incomplete]}
              content:
                type: array
                items:
                  type: object
                  required: [type, text]
                  properties: {type: {enum: [output_text, reasoning_text]}, text: *text}
              call_id: *text
              name: *text
              arguments: *text
              input: *text
        usage:
          type: object
          required: [input_tokens, output_tokens, total_tokens]
          properties: {input_tokens: *count, output_tokens: *count, total_tokens: *count}
    MessageReply:
      type: object
      required: [id, type, role, model, content, stop_reason, stop_sequence, usage]
      properties:
        id: *text
        type: {const: message}
        role: {const: assistant}
        model: *text
        stop_reason: {enum: [end_turn, max_tokens, stop_sequence, tool_use]}
        stop_sequence: *optional_text
        content:
          type: array
          items:
            type: object
            required: [type]
            properties:
              type: {enum: [text, thinking, tool_use]}
              text: *text
              thinking: *text
              id: *text
              name: *text
              input: {type: object}
        usage:
          type: object
          required: [input_tokens, cache_read_input_tokens, output_tokens]
          properties: {input_tokens: *count, cache_read_input_tokens: *count, output_tokens: *count}
