-- The bucket of the transaction that a branch ran in, if that was opened for a key. The row moves with it.
SET @add_bucket = IF(
    EXISTS (SELECT 1 FROM information_schema.columns
            WHERE table_schema = DATABASE() AND table_name = 'evenkeel_branches' AND column_name = 'bucket'),
    'DO 0',
    'ALTER TABLE evenkeel_branches ADD COLUMN bucket SMALLINT, ADD INDEX by_bucket (bucket)'
);
PREPARE add_bucket FROM @add_bucket;
EXECUTE add_bucket;
DEALLOCATE PREPARE add_bucket;
