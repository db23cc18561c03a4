-- Counts the reviews of each kind of venue. From the repository's root:
--   batchgen sql examples/sql_reviews.sql --job venue=jobs/reviews.yaml --param last_id=9

-- Choose the rows first, so that the model sees only these, in full batches.
CREATE TEMP TABLE chosen AS
SELECT id, text FROM 'jobs/data/reviews.csv' WHERE id <= $last_id;

CREATE TEMP TABLE venues AS
SELECT id, unnest(venue(text)) FROM chosen;

SELECT kind, count(*) AS reviews, count(*) FILTER (liked) AS liked
FROM venues
WHERE _status = 'ok'
GROUP BY kind
ORDER BY kind;
