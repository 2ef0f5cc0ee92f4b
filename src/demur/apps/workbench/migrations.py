"""The database's schema. Its version is the number of these steps that it has had. Steps are added, never edited."""

MIGRATIONS = (
    """
    CREATE TABLE images (
        digest TEXT PRIMARY KEY, place TEXT NOT NULL, size INTEGER NOT NULL, modified INTEGER, added REAL NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX images_by_place ON images (place);
    CREATE TABLE cases (
        number INTEGER PRIMARY KEY AUTOINCREMENT, revision INTEGER NOT NULL DEFAULT 0,
        id TEXT, patient TEXT, study TEXT, plan TEXT, inputs TEXT, label TEXT, conflict INTEGER, removed INTEGER
    );
    CREATE INDEX cases_by_id ON cases (id);
    CREATE INDEX cases_of_plans ON cases (plan) WHERE plan != '';
    CREATE TABLE views (
        number INTEGER NOT NULL, digest TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (number, digest, name)
    ) WITHOUT ROWID;
    CREATE INDEX views_by_digest ON views (digest);
    CREATE INDEX views_by_name ON views (name);
    CREATE TABLE changes (
        revision INTEGER PRIMARY KEY AUTOINCREMENT, number INTEGER NOT NULL, kind TEXT NOT NULL,
        author TEXT NOT NULL, at TEXT NOT NULL, undoes INTEGER, state TEXT NOT NULL
    );
    CREATE INDEX changes_by_case ON changes (number);
    CREATE TABLE results (
        model TEXT NOT NULL, number INTEGER NOT NULL, inputs TEXT NOT NULL, tier TEXT NOT NULL, reason TEXT NOT NULL,
        probability REAL, result TEXT NOT NULL, PRIMARY KEY (model, number, inputs)
    );
    CREATE INDEX results_in_brief ON results (model, number, inputs, tier, reason, probability);
    CREATE INDEX results_by_case ON results (number);
    CREATE INDEX results_absent ON results (tier) WHERE tier = 'absent';
    CREATE TABLE identity (id TEXT NOT NULL);
    INSERT INTO identity VALUES (lower(hex(randomblob(8))));
    CREATE TABLE readers (name TEXT PRIMARY KEY, saw_answers_to INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE revealed (name TEXT NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (name, number)) WITHOUT ROWID;
    """,
    """
    CREATE TABLE instances (
        key TEXT PRIMARY KEY, number INTEGER, digest TEXT, set_aside TEXT NOT NULL, times INTEGER NOT NULL DEFAULT 1
    ) WITHOUT ROWID;
    CREATE INDEX instances_by_case ON instances (number);
    CREATE TABLE outbox (
        number INTEGER NOT NULL, kind TEXT NOT NULL, state TEXT NOT NULL, content BLOB,
        tries INTEGER NOT NULL DEFAULT 0, due REAL NOT NULL DEFAULT 0, PRIMARY KEY (number, kind)
    );
    CREATE INDEX outbox_by_state ON outbox (state, due);
    """,
)
