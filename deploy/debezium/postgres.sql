-- Copies each row of Debezium's outbox table into evenkeel's, in the writer's own transaction.
-- Run it as the owner of evenkeel's tables, with their schema on the search path.
-- Change the table's name and the topics' prefix if yours are not Debezium's defaults.

-- The function keeps this path. With `pg_temp` last, a writer's temporary table cannot pass for the outbox.
SELECT set_config('search_path', current_setting('search_path') || ', pg_temp', false);

-- It runs as its owner, so that the service needs no new right.
CREATE FUNCTION outbox_to_evenkeel() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO evenkeel_outbox (id, topic, message_key, event_type, headers, payload)
    VALUES (
        NEW.id::text,
        'outbox.event.' || NEW.aggregatetype,
        NEW.aggregateid::text,
        NEW.type,
        jsonb_build_object('id', NEW.id::text),
        CASE WHEN pg_typeof(NEW.payload) = 'bytea'::regtype THEN NEW.payload::text::bytea
             ELSE convert_to(NEW.payload::text, 'UTF8') END
    );
    RETURN NULL;
END
$$;
REVOKE ALL ON FUNCTION outbox_to_evenkeel() FROM PUBLIC;

CREATE TRIGGER to_evenkeel AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION outbox_to_evenkeel();
