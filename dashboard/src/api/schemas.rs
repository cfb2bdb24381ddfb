//! The shapes of the API's replies. A test holds real replies against them.
//!
//! A member is `name:type`. `[T]` is a list, `{T}` a map, and `T?` may be null or absent. `+T` takes in another's members.

pub(super) const SCHEMAS: &[(&str, &str)] = &[
    ("Count", "count:integer"),
    ("Changed", "count:integer seen:string?"),
    ("Sum", "currency:string count:integer amount:decimal"),
    (
        "Status",
        "at:time outbox:Backlog oldest_pending_seconds:integer leaders:[Leader] paused:[Pause] consumers:[Held] lag:{integer}
         open:[Sum] proposed:[Sum] jobs:[Job] transactions:Unfinished shards:[Shard]",
    ),
    (
        "Shard",
        "shard:string url:string error:string? buckets:integer ranges:string moving:[Moving] replicas:[Replica]
         outbox:Backlog? leader:string?",
    ),
    ("Moving", "ranges:string step:string peer:string"),
    ("Replica", "replica:string seconds:any? error:string? healthy:boolean"),
    ("Aging", "ages:[Age] waiting:integer"),
    ("Age", "label:string count:integer sums:[Sum] since:string? until:string?"),
    ("Backlog", "pending:integer oldest_pending:time? scheduled:integer held:integer failed:integer"),
    ("Leader", "lease:string holder:string"),
    ("Pause", "service:string by:string since:time"),
    ("Held", "consumer:string status:string count:integer"),
    ("Point", "at:time highest:{integer}"),
    ("Alert", "kind:string job:string message:string raised_at:time sent_at:time?"),
    ("Instance", "name:string version:string services:[Health] started_at:time seen_at:time"),
    ("Health", "name:string problem:string?"),
    ("Service", "name:string about:string pausable:boolean paused:Pause? leader:string? lag:integer?"),
    ("Attempt", "at:time error:string"),
    (
        "Message",
        "id:string topic:string? key:string? status:string? error:string? event_type:string? created_at:time? due_at:time?
         attempts:integer? history:[Attempt]? seq:integer?",
    ),
    ("Journey", "+Message headers:object? payload:string? payload_hex:string? payload_bytes:integer? consumers:[Reception]"),
    ("Reception", "consumer:string received_at:time? set_aside:DeadLetter?"),
    (
        "DeadLetter",
        "id:string consumer:string topic:string key:string? status:string error:string? attempts:integer history:[Attempt]
         created_at:time due_at:time? place:integer",
    ),
    ("Failures", "relay:[Failure] consumers:[Failure]"),
    ("Failure", "owner:string error:string count:integer oldest:time seen:string"),
    ("Job", "name:string counts:{integer} open:[Sum] last_run:Run? last_success:time? next_run:time? settings:object?"),
    (
        "Run",
        "id:integer job:string period:string? key:string? status:string started_at:time duration_ms:integer? error:string?
         left_rows:integer right_rows:integer counts:{integer} totals:[Total] changes:{integer} breaker:string? doubt:string? files:[File]
         notes:[string]",
    ),
    ("Total", "currency:string left:decimal right:decimal only_left:decimal only_right:decimal mismatch:decimal duplicate:decimal tolerated:decimal"),
    ("File", "side:string path:string size:integer modified:time? sha256:string"),
    (
        "Discrepancy",
        "id:integer job:string kind:string key:{string?} status:string period:string? amount:decimal? currency:string
         evidence:Evidence version:integer run:integer assignee:string? created_at:time opens_at:time awaits:string? doubt:string?
         checked_at:time",
    ),
    ("Evidence", "fields:[string] left:[Row] right:[Row] elsewhere:boolean?"),
    ("Row", "values:{string?} file:string? line:integer? period:string? count:integer?"),
    ("Dossier", "+Discrepancy compensations:[Compensation] timeline:[Event] files:[File] seen:string"),
    ("Ignored", "+Discrepancy write_off:Compensation?"),
    ("Event", "at:time what:string actor:string? note:string? evidence:Evidence?"),
    (
        "Compensation",
        "id:integer job:string discrepancy:integer key:{string?} version:integer status:string rule:string action:Action
         amount:decimal? currency:string needed:integer approvers:[string] proposer:string? note:string? attempts:integer
         error:string? unconfirmed:boolean idempotency_key:string created_at:time updated_at:time earlier:[EarlierRepair]",
    ),
    (
        "EarlierRepair",
        "id:integer job:string rule:string status:string amount:decimal? currency:string updated_at:time
         same_idempotency_key:boolean",
    ),
    (
        "Action",
        "type:string on:string? statement:string? args:[[string?]]? expect_rows:integer? topic:string? key:string? event_type:string?
         payload:any? method:string? url:string? body:any? instructions:string?",
    ),
    ("Approvals", "approved:[integer] refused:[Refused]"),
    ("Refused", "id:integer error:string"),
    ("Unfinished", "running:integer stuck:integer"),
    ("SagaStep", "action:string compensate:string? status:string? payload:any?"),
    ("TccStep", "try:string confirm:string cancel:string status:string? payload:any?"),
    ("Delivery", "action:string payload:any?"),
    ("Publication", "topic:string key:string? payload:any"),
    (
        "TransactionSummary",
        "id:string mode:string status:string phase:string coordinator:string reason:string? error:string? created_at:time
         seen:string irreversible:[integer]",
    ),
    ("Transactions", "items:[TransactionSummary] next:string?"),
    ("Transaction", "+TransactionSummary steps:[{string}] timeline:[Moment]"),
    ("Moment", "at:time what:string times:integer step:integer? op:string? note:string"),
    ("AuditEntry", "id:integer at:time actor:string action:string subject:string reason:string? before:any? after:any?"),
    ("User", "name:string role:string"),
    ("Account", "+User created_at:time tokens:integer sponsor:string? seen:string"),
    (
        "Invitation",
        "+User id:integer present_role:string? invited_by:string confirmed_by:string? needs_code:boolean expires_at:time",
    ),
    ("Invited", "+Invitation link:string"),
    ("Confirmed", "+Invitation code:string"),
    ("Error", "error:string"),
];
