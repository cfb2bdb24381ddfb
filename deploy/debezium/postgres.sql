-- Copies each row of Debezium's outbox table into evenkeel's, in the writer's own transaction.
-- Run it as the owner of evenkeel's tables, with their schema on the search path.
-- Change the table's name and the topics' prefix if yours are not Debezium's defaults.

-- The function keeps this path. With `pg_temp` last, a writer's temporary table cannot pass for the outbox.
SELECT set_config('search_path', current_setting('search_path') || ', pg_temp', false);

-- It runs as its owner, so that the service needs no new right.
CREATE FUNCTION outbox_to_evenkeel() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    event_id text := NEW.id::text;
    id_header text := event_id;
    event_key text := NEW.aggregateid::text;
BEGIN
    -- An id or a key of 16 bytes is written as a UUID. Kafka Connect writes a header of bytes in Base64.
    IF pg_typeof(NEW.id) = 'bytea'::regtype THEN
        id_header := encode(event_id::bytea, 'base64');
        IF length(event_id::bytea) = 16 THEN
            event_id := encode(event_id::bytea, 'hex')::uuid;
        END IF;
    END IF;
    IF pg_typeof(NEW.aggregateid) = 'bytea'::regtype THEN
        IF length(event_key::bytea) = 16 THEN
            event_key := encode(event_key::bytea, 'hex')::uuid;
        END IF;
    END IF;
    INSERT INTO evenkeel_outbox (id, topic, message_key, event_type, headers, payload)
    VALUES (
        event_id,
        'outbox.event.' || NEW.aggregatetype,
        event_key,
        NEW.type,
        jsonb_build_object('id', id_header),
        CASE WHEN pg_typeof(NEW.payload) = 'bytea'::regtype THEN NEW.payload::text::bytea
             ELSE convert_to(NEW.payload::text, 'UTF8') END
    );
    RETURN NULL;
END
$$;
REVOKE ALL ON FUNCTION outbox_to_evenkeel() FROM PUBLIC;

CREATE TRIGGER to_evenkeel AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION outbox_to_evenkeel();
