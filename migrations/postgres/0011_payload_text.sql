-- A consumer's messages that wait, and are older than what its inbox remembers, now say so as parked ones do.
UPDATE evenkeel_held
SET error = 'it is older than what the inbox remembers, and may have been handled: retry it if it was not',
    due_at = created_at
WHERE side = 'consumer' AND state = 'held' AND due_at IS NULL AND headers LIKE '%"too_old":true%'
  AND (headers NOT LIKE '%"doubt":%' OR headers LIKE '%"doubt":"it is older than what the inbox remembers%');

-- The payload of a writer that has a string. Readers take its UTF-8 where `payload` is NULL.
ALTER TABLE evenkeel_outbox ADD COLUMN payload_text text;
