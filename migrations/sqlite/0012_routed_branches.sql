-- The bucket of the transaction that a branch ran in, if that was opened for a key. The row moves with it.
ALTER TABLE evenkeel_branches ADD COLUMN bucket INTEGER;
CREATE INDEX evenkeel_branches_by_bucket ON evenkeel_branches (bucket) WHERE bucket IS NOT NULL;
