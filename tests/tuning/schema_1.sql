-- A database as the first release wrote it. Every later release must read it.
CREATE TABLE tilewright_schema (version INTEGER NOT NULL);
CREATE TABLE tilewright_studies (
    id TEXT PRIMARY KEY, signature TEXT NOT NULL, family TEXT NOT NULL, hardware TEXT NOT NULL,
    threads INTEGER NOT NULL, emitter TEXT NOT NULL, details TEXT NOT NULL);
CREATE TABLE tilewright_trials (
    id TEXT PRIMARY KEY, study TEXT NOT NULL REFERENCES tilewright_studies, run TEXT NOT NULL,
    created DOUBLE PRECISION NOT NULL, cost DOUBLE PRECISION NOT NULL, schedule TEXT NOT NULL,
    state TEXT NOT NULL, seconds DOUBLE PRECISION, won INTEGER NOT NULL, note TEXT NOT NULL);
CREATE TABLE tilewright_runs (
    id TEXT PRIMARY KEY, hardware TEXT NOT NULL, emitter TEXT NOT NULL,
    created DOUBLE PRECISION NOT NULL, budget DOUBLE PRECISION NOT NULL, details TEXT NOT NULL);
INSERT INTO tilewright_schema VALUES (1);
INSERT INTO tilewright_studies VALUES ('3cae780bdf0df0c181895d721a3697fb', 'signature', 'family', 'Some CPU', 2, 'llvmlite-0', '{
    "kernel": "tilewright 1 kernel\nextern in0: f32[64]\ndef out0: f32[64] for n < 64 {\n  out0[n] = in0[n] * 2.0\n}\n",
    "sizes": {"n": 64}, "choices": {"block_n": [16, 32, 64]}, "library": false, "sampler": "ours",
    "machine": {"is_gpu": false, "threads": 2, "vector_bytes": 32, "registers": 16, "l1_bytes": 32768, "l2_bytes": 524288},
    "cache": {"weights": [], "graph_bytes": 512}, "source": "=mul, \"é\"; --"}');
INSERT INTO tilewright_trials VALUES
    ('t1', '3cae780bdf0df0c181895d721a3697fb', 'run', 1700000001.5, 0.25, '{"block_n": 64}', 'timed', 2e-6, 1, ''),
    ('t2', '3cae780bdf0df0c181895d721a3697fb', 'run', 1700000002.5, 0.25, '{"block_n": 16}', 'crashed', NULL, 0, '''Segmentation fault'),
    ('t3', '3cae780bdf0df0c181895d721a3697fb', 'run', 1700000003.5, 0.25, '{"block_n": 32}', 'timed', 1e-6, 1, '');
INSERT INTO tilewright_runs VALUES ('run', 'Some CPU', 'llvmlite-0', 1700000004.5, 45, '{}');
