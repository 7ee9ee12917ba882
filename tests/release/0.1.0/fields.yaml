DELETE /requests/ID: {id: string, cancelled: =true}
GET /api/ps:
  models:
  - name: string
    model: string
    size: integer
    digest: string
    details: &parent_model_etc
      parent_model: string
      format: ="gguf"
      family: string
      families: [string]
      parameter_size: string
      quantization_level: string
    size_vram: integer
    context_length: integer
    expires_at: string
GET /api/tags:
  models:
  - name: string
    model: string
    size: integer
    digest: string
    details: *parent_model_etc
    modified_at: string
GET /api/version: {version: string, homeserve_version: string}
GET /health: {status: ="ok", state: string}
GET /health, unavailable: {status: ="unavailable", state: string, detail: string}
GET /status:
  state: string
  detail: string
  batching: string
  slots: integer
  context: integer
  pool_tokens: integer
  sequences: integer
  step_tokens: integer
  running: integer
  waiting: integer
  paused: integer
  worker_pid: integer or null
  allocations:
  - {device: string, weights_bytes: integer, cache_bytes: integer, compute_bytes: integer}
  pool: {active_tokens: integer, cached_tokens: integer, free_tokens: integer, host_bytes: integer, host_limit_bytes: integer}
  totals: {steps: integer, prompt_tokens: integer, output_tokens: integer, pauses: integer, restarts: integer, steps_over_target: integer, busy_s: number, native_s: number}
  requests:
  - {id: string, owner: string, request_class: string, phase: string, slot: integer or null, prompt_tokens: integer, computed_tokens: integer, cached_tokens: integer, output_tokens: integer, tokens_per_s: number or null, age_s: number, pauses: integer}
  steps:
  - number: integer
    duration_s: number
    work:
    - {slot: integer, request_id: string, request_class: string, phase: string, tokens: integer}
  version: string
  model: string
  host: string
  port: integer
  pid: integer
  uptime_s: number
  classes: &voice_etc
    voice: &priority_etc {priority: integer, first_token_s: number or null, pause_s: number or null, pace_tokens_per_s: number or null, done_s: number or null, reply_tokens: integer or null}
    chat: *priority_etc
    code: *priority_etc
    document: *priority_etc
    background: *priority_etc
  hardware: &cards_etc
    cards: []
    cpu: {name: string or null, cores: integer or null, load_percent: number or null}
    ram: {total_bytes: integer or null, used_bytes: integer or null, free_bytes: integer or null, limited: boolean, swap_used_bytes: integer or null}
    backends: []
  recent:
    requests: integer
    prompt_tokens: integer
    cached_tokens: integer
    output_tokens: integer
    classes:
      chat:
        requests: integer
        completed: integer
        on_target: integer
        first_token_s: {p50: number, p95: number}
        per_token_s: {p50: number, p95: number}
        queue_s: {p50: number, p95: number}
        prefill_s: {p50: number, p95: number}
        longest_pause_s: {p50: number, p95: number}
        total_s: {p50: number, p95: number}
    rejections: {context_length_exceeded: integer}
    failures: {engine_failed: integer}
    owners:
    - {owner: string, label: string, requests: integer, rejected: integer, prompt_tokens: integer, output_tokens: integer, last_seen_at: number}
    window_s: number
    history_problem: string
GET /v1/models:
  object: ="list"
  data:
  - &id_etc {id: string, object: ="model", created: integer, owned_by: ="homeserve", max_model_len: integer}
GET /v1/models/any: *id_etc
Ollama's error: {error: string, code: string}
OpenAI's error:
  error: {message: string, type: string, param: string or null, code: string}
POST /api/chat: &model_etc
  model: string
  created_at: string
  message:
    role: ="assistant"
    content: string
    thinking: string
    tool_calls:
    - id: string
      function:
        index: integer
        name: string
        arguments: {'on': boolean}
  done: boolean
  done_reason: string
  total_duration: integer
  load_duration: integer
  prompt_eval_count: integer
  prompt_eval_cached_count: integer
  prompt_eval_duration: integer
  eval_count: integer
  eval_duration: integer
  timings: &queue_s_etc {queue_s: number, prefill_s: number, decode_s: number, pauses: integer}
POST /api/chat, streamed: *model_etc
POST /api/generate: &model_etc2
  model: string
  created_at: string
  response: string
  thinking: string
  done: boolean
  done_reason: string
  total_duration: integer
  load_duration: integer
  prompt_eval_count: integer
  prompt_eval_cached_count: integer
  prompt_eval_duration: integer
  eval_count: integer
  eval_duration: integer
  timings: *queue_s_etc
POST /api/generate, streamed: *model_etc2
POST /api/show:
  template: string
  parameters: string
  details: *parent_model_etc
  model_info: {general.architecture: string, llama.attention.layer_norm_rms_epsilon: number, llama.block_count: integer, llama.context_length: integer, llama.embedding_length: integer, llama.feed_forward_length: integer, llama.attention.head_count: integer, llama.attention.head_count_kv: integer, llama.vocab_size: integer, general.parameter_count: integer}
  capabilities: [string]
  modified_at: string
POST /v1/chat/completions:
  id: string
  object: ="chat.completion"
  created: integer
  model: string
  choices:
  - index: integer
    message:
      role: ="assistant"
      content: string or null
      reasoning_content: string
      tool_calls:
      - id: string
        type: ="function"
        function: {name: string, arguments: string}
    logprobs: any
    finish_reason: string
  usage: &prompt_tokens_etc
    prompt_tokens: integer
    completion_tokens: integer
    total_tokens: integer
    prompt_tokens_details: {cached_tokens: integer}
  timings: *queue_s_etc
POST /v1/chat/completions, streamed:
  id: string
  object: ="chat.completion.chunk"
  created: integer
  model: string
  choices:
  - index: integer
    delta:
      role: ="assistant"
      content: string
      reasoning_content: string
      tool_calls:
      - index: integer
        id: string
        type: ="function"
        function: {name: string, arguments: string}
    logprobs: any
    finish_reason: string or null
  timings: *queue_s_etc
  usage: *prompt_tokens_etc
POST /v1/completions:
  id: string
  object: ="text_completion"
  created: integer
  model: string
  choices:
  - {index: integer, text: string, logprobs: any, finish_reason: string}
  usage: *prompt_tokens_etc
  timings: *queue_s_etc
POST /v1/completions, streamed:
  id: string
  object: ="text_completion"
  created: integer
  model: string
  choices:
  - {index: integer, text: string, logprobs: any, finish_reason: string or null}
  timings: *queue_s_etc
  usage: *prompt_tokens_etc
ask:
  id: string
  object: ="chat.completion"
  created: integer
  model: string
  choices:
  - index: integer
    message: {role: ="assistant", content: string}
    logprobs: any
    finish_reason: string
  usage: *prompt_tokens_etc
  timings: *queue_s_etc
card: {name: string, vendor: string, pci_address: string or null, unified: boolean, problem: string or null, total_bytes: integer or null, used_bytes: integer or null, free_bytes: integer or null, load_percent: number or null, temperature_c: number or null, power_w: number or null, power_limit_w: number or null}
connect:
  app: string
  url: string
  key: string or null
  model: string
  context_tokens: integer
  addresses: {this_box: string, container: string or null, network: string or null}
  notes: []
  steps:
  - where: string
    settings: {}
    is_environment: boolean
doctor:
  ok: boolean
  findings:
  - check: string
    level: string
    message: string
    fixes: [string]
estimate:
  version: =1
  model: string
  architecture: string or null
  trained_tokens: integer or null
  fits: boolean
  verdict: string
  weights_bytes: integer
  cache_bytes: integer
  compute_bytes: integer
  runtime_bytes: integer
  total_bytes: integer
  host_cache_bytes: integer
  checkpoint_bytes: integer
  cache_source: string
  dry_run: boolean
  engine:
    slots: integer
    context_tokens: integer
    pool_tokens: integer
    sequences: integer
    step_tokens: integer
    kv_type: string
    threads: integer
    host_cache_bytes: integer
    placement:
      gpu: boolean
      cards: []
      split: []
      gpu_layers: integer or null
      ram_expert_layers: integer
  formula: {layers: integer, tokens: integer, kv_heads: integer, head_size: integer, kv_type: string, size_bytes: integer}
  worst_case_tokens: integer
  typical_case: {requests: integer, prompt_tokens: integer, reply_tokens: integer, cache_bytes: integer, tokens: integer}
  devices:
  - {device: string, label: string, capacity_bytes: integer or null, free_bytes: integer or null, weights_bytes: integer, cache_bytes: integer, compute_bytes: integer, runtime_bytes: integer, headroom_bytes: integer, host_cache_bytes: integer, daemon_bytes: integer, needed_bytes: integer, short_bytes: integer}
  grid:
  - slots: integer
    largest_context_tokens: integer or null
    contexts:
    - {context_tokens: integer, total_bytes: integer, fits: boolean}
  advice:
  - title: string
    changes: {}
    price: string
  notes: []
estimate --list:
  version: =1
  models:
  - {name: string, path: string, source: string, file_bytes: integer, architecture: string, tensor_type: string, trained_tokens: integer}
key add: {name: string, key: string, default_class: string or null, highest_class: string or null, weight: number, max_concurrent: integer or null, admin: boolean, front_end: boolean}
key list:
  keys:
  - {default_class: string or null, highest_class: string or null, weight: number, max_concurrent: integer or null, admin: boolean, front_end: boolean, name: string, created_at: number, revoked_at: number or null, requests: integer, rejected: integer, prompt_tokens: integer, output_tokens: integer, last_used_at: number or null}
replay:
  version: =1
  started_at: string
  elapsed_s: number
  interrupted: boolean
  quick: boolean
  model: string
  url: string or null
  machine: *cards_etc
  settings: {engine: string, device: string, threads: integer, kv_type: string, headroom_bytes: integer, trained_tokens: integer}
  profile: string
  targets: *voice_etc
  workload: &name_etc2 {name: string, description: string, arrivals: string, seed: integer, scale: number, rate_per_minute: number or null}
  noise: number
  fits:
  - slots: integer
    largest_context: integer or null
    limits: &slots_etc {slots: integer, context: integer, pool: integer, step_tokens: integer}
    needed_bytes: integer or null
    full_prompt_s: number or null
  depth_measured: boolean
  levels:
  - requests: integer
    completed: integer
    rejected: integer
    timed_out: integer
    failed: integer
    stopped_early: integer
    window_s: number
    goodput: number
    output_tokens: integer or null
    prompt_tokens: integer or null
    cached_tokens: integer or null
    output_tokens_per_s: number or null
    prompt_tokens_per_s: number or null
    ttft_s: &samples_etc
      samples: integer
      p50: number
      p95: number
      p99: number
      too_few: []
    tpot_s: *samples_etc
    itl_s: *samples_etc
    longest_pause_s: *samples_etc
    queue_s: *samples_etc
    completion_s: *samples_etc
    pauses: integer or null
    peak_kv_tokens: integer or null
    concurrency: integer
    peak_streams: integer
    fairness: number or null
    pool_tokens: integer or null
    peak_ram_bytes: integer or null
    peak_vram_bytes: integer or null
    least_free_ram_bytes: integer or null
    least_free_vram_bytes: integer or null
    engine_restarts: integer or null
    classes:
      voice: &requests_etc
        requests: integer
        completed: integer
        rejected: integer
        timed_out: integer
        failed: integer
        stopped_early: integer
        window_s: number
        goodput: number
        output_tokens: integer or null
        prompt_tokens: integer or null
        cached_tokens: integer or null
        output_tokens_per_s: number or null
        prompt_tokens_per_s: number or null
        ttft_s: *samples_etc
        tpot_s: *samples_etc
        itl_s: *samples_etc
        longest_pause_s: *samples_etc
        queue_s: *samples_etc
        completion_s: *samples_etc
        pauses: integer or null
        peak_kv_tokens: integer or null
    samples:
    - &name_etc
      name: string
      request_class: string
      outcome: string
      status: integer or null
      error: string
      sent_s: number
      ttft_s: number or null
      itl_s: [number]
      completion_s: number
      finish_reason: string or null
      prompt_tokens: integer or null
      cached_tokens: integer or null
      output_tokens: integer or null
      queue_s: number or null
      pauses: integer or null
      tpot_s: number or null
      longest_pause_s: number or null
    limits: *slots_etc
    gain: number or null
    static:
      requests: integer
      completed: integer
      rejected: integer
      timed_out: integer
      failed: integer
      stopped_early: integer
      window_s: number
      goodput: number
      output_tokens: integer or null
      prompt_tokens: integer or null
      cached_tokens: integer or null
      output_tokens_per_s: number or null
      prompt_tokens_per_s: number or null
      ttft_s: *samples_etc
      tpot_s: *samples_etc
      itl_s: *samples_etc
      longest_pause_s: *samples_etc
      queue_s: *samples_etc
      completion_s: *samples_etc
      pauses: integer or null
      peak_kv_tokens: integer or null
      concurrency: integer
      peak_streams: integer
      fairness: number or null
      pool_tokens: integer or null
      peak_ram_bytes: integer or null
      peak_vram_bytes: integer or null
      least_free_ram_bytes: integer or null
      least_free_vram_bytes: integer or null
      engine_restarts: integer or null
      classes:
        voice: *requests_etc
      samples:
      - *name_etc
    breaches:
    - {rule: string, concurrency: integer, reason: string}
  stopped_by: any
  worst_cases:
  - limits: *slots_etc
    outcome: string
    reason: string
    full_prompt_s: number or null
    measurement:
      requests: integer
      completed: integer
      rejected: integer
      timed_out: integer
      failed: integer
      stopped_early: integer
      window_s: number
      goodput: number
      output_tokens: integer or null
      prompt_tokens: integer or null
      cached_tokens: integer or null
      output_tokens_per_s: number or null
      prompt_tokens_per_s: number or null
      ttft_s: *samples_etc
      tpot_s: *samples_etc
      itl_s: *samples_etc
      longest_pause_s: *samples_etc
      queue_s: *samples_etc
      completion_s: *samples_etc
      pauses: integer or null
      peak_kv_tokens: integer or null
      concurrency: integer
      peak_streams: integer
      fairness: number or null
      pool_tokens: integer or null
      peak_ram_bytes: integer or null
      peak_vram_bytes: integer or null
      least_free_ram_bytes: integer or null
      least_free_vram_bytes: integer or null
      engine_restarts: integer or null
      classes:
        document: *requests_etc
      samples:
      - *name_etc
  recommendation:
    slots: integer
    context: integer
    pool: integer
    step_tokens: integer
    reasons: [string]
    meets_targets: boolean or null
    batching_pays: boolean or null
    proven: boolean
    proof: {model: string, device: string, engine: string, slots: integer, context: integer, date: string}
  notes: []
replay --url:
  version: =1
  started_at: string
  elapsed_s: number
  interrupted: boolean
  quick: boolean
  model: string
  url: string or null
  machine: *cards_etc
  settings: {batching: string, slots: integer, context: integer, pool_tokens: integer, step_tokens: integer}
  profile: string
  targets: *voice_etc
  workload: *name_etc2
  noise: number
  fits: []
  depth_measured: boolean
  levels:
  - requests: integer
    completed: integer
    rejected: integer
    timed_out: integer
    failed: integer
    stopped_early: integer
    window_s: number
    goodput: number
    output_tokens: integer or null
    prompt_tokens: integer or null
    cached_tokens: integer or null
    output_tokens_per_s: number or null
    prompt_tokens_per_s: number or null
    ttft_s: *samples_etc
    tpot_s: *samples_etc
    itl_s: *samples_etc
    longest_pause_s: *samples_etc
    queue_s: *samples_etc
    completion_s: *samples_etc
    pauses: integer or null
    peak_kv_tokens: integer or null
    concurrency: integer
    peak_streams: integer
    fairness: number or null
    pool_tokens: integer or null
    peak_ram_bytes: integer or null
    peak_vram_bytes: integer or null
    least_free_ram_bytes: integer or null
    least_free_vram_bytes: integer or null
    engine_restarts: integer or null
    classes:
      chat: *requests_etc
    samples:
    - *name_etc
    limits: any
    gain: number or null
    static: any
    breaches:
    - {rule: string, concurrency: integer, reason: string}
  stopped_by: any
  worst_cases: []
  recommendation: any
  notes: []
simulate:
  slots: integer
  useful_slot_steps: integer
  static:
    steps: integer
    utilization: number
    schedule:
    - [integer or null]
  continuous:
    steps: integer
    utilization: number
    schedule:
    - [integer or null]
  backlog_limit: {steps: number, speedup: number}
