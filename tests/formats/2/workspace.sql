BEGIN TRANSACTION;
CREATE TABLE cases (
        number INTEGER PRIMARY KEY AUTOINCREMENT, revision INTEGER NOT NULL DEFAULT 0,
        id TEXT, patient TEXT, study TEXT, plan TEXT, inputs TEXT, label TEXT, conflict INTEGER, removed INTEGER
    );
INSERT INTO "cases" VALUES(1,1,'synthetic-first-0002','synthetic-first-0002','','','8055721e7907f9307e84e642','',0,0);
INSERT INTO "cases" VALUES(2,6,'synthetic-first-0000','synthetic-first-0000','','','f1442456dd4f6e5a561a9fde','',1,0);
INSERT INTO "cases" VALUES(3,8,'synthetic-first-0003','synthetic-first-0003','','','6f13b14e01c0ebf9fdcaa681','malignant',0,0);
INSERT INTO "cases" VALUES(4,4,'synthetic-first-0001','synthetic-first-0001','','','1543c7606532573c1dd48cee','',0,0);
CREATE TABLE changes (
        revision INTEGER PRIMARY KEY AUTOINCREMENT, number INTEGER NOT NULL, kind TEXT NOT NULL,
        author TEXT NOT NULL, at TEXT NOT NULL, undoes INTEGER, state TEXT NOT NULL
    );
INSERT INTO "changes" VALUES(1,1,'added','Reader A','2026-12-30T00:01:59+00:00',NULL,'{"details":{"id":"synthetic-first-0002","patient":"synthetic-first-0002"},"pictures":[{"digest":"a311dd1fcaff0d9a176b9421874991080e51320919010783561289183bb2c11d","name":"images/synthetic-first-0002.png","box":[96.0,51.0,164.0,118.0]}],"listed":{"m.csv":{"details":{"id":"synthetic-first-0002","patient":"synthetic-first-0002"},"pictures":[{"digest":"a311dd1fcaff0d9a176b9421874991080e51320919010783561289183bb2c11d","name":"images/synthetic-first-0002.png","box":[96.0,51.0,164.0,118.0]}]}}}');
INSERT INTO "changes" VALUES(2,2,'added','Reader A','2026-12-30T00:01:59+00:00',NULL,'{"details":{"id":"synthetic-first-0000","patient":"synthetic-first-0000"},"pictures":[{"digest":"14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f","name":"images/synthetic-first-0000.png","box":[101.0,68.0,161.0,113.0]}],"opinions":[{"label":"malignant","author":"m.csv","at":"2026-12-30T00:01:59+00:00","by_file":true}],"listed":{"m.csv":{"details":{"id":"synthetic-first-0000","patient":"synthetic-first-0000"},"pictures":[{"digest":"14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f","name":"images/synthetic-first-0000.png","box":[101.0,68.0,161.0,113.0]}],"label":"malignant"}}}');
INSERT INTO "changes" VALUES(3,3,'added','Reader A','2026-12-30T00:01:59+00:00',NULL,'{"details":{"id":"synthetic-first-0003","patient":"synthetic-first-0003"},"pictures":[{"digest":"9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a","name":"images/synthetic-first-0003.png"}],"listed":{"m.csv":{"details":{"id":"synthetic-first-0003","patient":"synthetic-first-0003"},"pictures":[{"digest":"9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a","name":"images/synthetic-first-0003.png"}]}}}');
INSERT INTO "changes" VALUES(4,4,'added','Reader A','2026-12-30T00:01:59+00:00',NULL,'{"details":{"id":"synthetic-first-0001","patient":"synthetic-first-0001"},"pictures":[{"digest":"a1aedfc5acbc83c794d27314a3e685260ce2395c245378bbf274978ea66d30af","name":"images/synthetic-first-0001.png","box":[92.0,46.0,184.0,107.0]}],"listed":{"m.csv":{"details":{"id":"synthetic-first-0001","patient":"synthetic-first-0001"},"pictures":[{"digest":"a1aedfc5acbc83c794d27314a3e685260ce2395c245378bbf274978ea66d30af","name":"images/synthetic-first-0001.png","box":[92.0,46.0,184.0,107.0]}]}}}');
INSERT INTO "changes" VALUES(5,2,'label','Reader A','2026-12-30T00:01:59+00:00',NULL,'{"details":{"id":"synthetic-first-0000","patient":"synthetic-first-0000"},"pictures":[{"digest":"14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f","name":"images/synthetic-first-0000.png","box":[101.0,68.0,161.0,113.0]}],"opinions":[{"label":"malignant","author":"m.csv","at":"2026-12-30T00:01:59+00:00","by_file":true},{"label":"malignant","author":"Reader A","at":"2026-12-30T00:01:59+00:00","blind":true}],"listed":{"m.csv":{"details":{"id":"synthetic-first-0000","patient":"synthetic-first-0000"},"pictures":[{"digest":"14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f","name":"images/synthetic-first-0000.png","box":[101.0,68.0,161.0,113.0]}],"label":"malignant"}}}');
INSERT INTO "changes" VALUES(6,2,'label','Reader A','2026-12-30T00:01:59+00:00',NULL,'{"details":{"id":"synthetic-first-0000","patient":"synthetic-first-0000"},"pictures":[{"digest":"14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f","name":"images/synthetic-first-0000.png","box":[101.0,68.0,161.0,113.0]}],"opinions":[{"label":"malignant","author":"m.csv","at":"2026-12-30T00:01:59+00:00","by_file":true},{"label":"benign","author":"Reader A","at":"2026-12-30T00:01:59+00:00","blind":true}],"listed":{"m.csv":{"details":{"id":"synthetic-first-0000","patient":"synthetic-first-0000"},"pictures":[{"digest":"14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f","name":"images/synthetic-first-0000.png","box":[101.0,68.0,161.0,113.0]}],"label":"malignant"}}}');
INSERT INTO "changes" VALUES(7,3,'label','Reader B','2026-12-30T00:01:59+00:00',NULL,'{"details":{"id":"synthetic-first-0003","patient":"synthetic-first-0003"},"pictures":[{"digest":"9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a","name":"images/synthetic-first-0003.png"}],"opinions":[{"label":"malignant","author":"Reader B","at":"2026-12-30T00:01:59+00:00","blind":false}],"listed":{"m.csv":{"details":{"id":"synthetic-first-0003","patient":"synthetic-first-0003"},"pictures":[{"digest":"9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a","name":"images/synthetic-first-0003.png"}]}}}');
INSERT INTO "changes" VALUES(8,3,'box','Reader B','2026-12-30T00:01:59+00:00',NULL,'{"details":{"id":"synthetic-first-0003","patient":"synthetic-first-0003"},"pictures":[{"digest":"9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a","name":"images/synthetic-first-0003.png","box":[90.0,50.0,170.0,120.0],"by_reader":true}],"opinions":[{"label":"malignant","author":"Reader B","at":"2026-12-30T00:01:59+00:00","blind":false}],"listed":{"m.csv":{"details":{"id":"synthetic-first-0003","patient":"synthetic-first-0003"},"pictures":[{"digest":"9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a","name":"images/synthetic-first-0003.png"}]}}}');
CREATE TABLE identity (id TEXT NOT NULL);
INSERT INTO "identity" VALUES('b2e299cb77ad67d8');
CREATE TABLE images (
        digest TEXT PRIMARY KEY, place TEXT NOT NULL, size INTEGER NOT NULL, modified INTEGER, added REAL NOT NULL
    ) WITHOUT ROWID;
INSERT INTO "images" VALUES('14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f','images/14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f.png',34253,NULL,1.79858891921162605291e+09);
INSERT INTO "images" VALUES('9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a','images/9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a.png',34663,NULL,1.79858891922066259382e+09);
INSERT INTO "images" VALUES('a1aedfc5acbc83c794d27314a3e685260ce2395c245378bbf274978ea66d30af','images/a1aedfc5acbc83c794d27314a3e685260ce2395c245378bbf274978ea66d30af.png',34850,NULL,1.79858891921456885342e+09);
INSERT INTO "images" VALUES('a311dd1fcaff0d9a176b9421874991080e51320919010783561289183bb2c11d','images/a311dd1fcaff0d9a176b9421874991080e51320919010783561289183bb2c11d.png',34317,NULL,1.79858891921664786344e+09);
CREATE TABLE instances (
        key TEXT PRIMARY KEY, number INTEGER, digest TEXT, set_aside TEXT NOT NULL, times INTEGER NOT NULL DEFAULT 1
    ) WITHOUT ROWID;
CREATE TABLE outbox (
        number INTEGER NOT NULL, kind TEXT NOT NULL, state TEXT NOT NULL, content BLOB,
        tries INTEGER NOT NULL DEFAULT 0, due REAL NOT NULL DEFAULT 0, PRIMARY KEY (number, kind)
    );
CREATE TABLE readers (name TEXT PRIMARY KEY, saw_answers_to INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "readers" VALUES('reader b',4);
CREATE TABLE results (
        model TEXT NOT NULL, number INTEGER NOT NULL, inputs TEXT NOT NULL, tier TEXT NOT NULL, reason TEXT NOT NULL,
        probability REAL, result TEXT NOT NULL, PRIMARY KEY (model, number, inputs)
    );
INSERT INTO "results" VALUES('8a5abcb85b2d7828',2,'f1442456dd4f6e5a561a9fde','rule_out','',4.66273017935046954485e-02,'{"answer":{"probability":0.046627301793504695,"predicted_class":"benign","mutual_information":0.00042590877874137956,"variance":0.000055303757415540425,"entropy":0.25345485142928964,"unfamiliarity":1.0806516028011344,"tier":"rule_out","reason":"","member_1":0.07736549433391399,"member_2":0.06249219511477092,"xmin":101.0,"ymin":68.0,"xmax":161.0,"ymax":113.0,"box_source":"given","box_confidence":null,"box_frame":null,"lesions":"","model":"8a5abcb85b2d7828","notices":["This model''s trunk started from random weights, not pretrained ones. It is for tests only."]},"error":"","absent":false,"fingerprints":["493049fc188f3910c3b6"]}');
INSERT INTO "results" VALUES('8a5abcb85b2d7828',3,'0761a8abc6e5866755e6d3a3','rule_out','',7.52754415359727785395e-03,'{"answer":{"probability":0.007527544153597278,"predicted_class":"benign","mutual_information":0.00045245891602515437,"variance":6.625970727257124e-6,"entropy":0.044302707576244056,"unfamiliarity":1.095842132811251,"tier":"rule_out","reason":"","member_1":0.010101640252669169,"member_2":0.004953448054525388,"xmin":89.0,"ymin":69.0,"xmax":159.0,"ymax":114.0,"box_source":"found","box_confidence":0.8647379185444921,"box_frame":null,"lesions":"","model":"8a5abcb85b2d7828","notices":["The model''s last adaptation was for given boxes. Cases with no box have its earlier thresholds.","This model''s trunk started from random weights, not pretrained ones. It is for tests only."]},"error":"","absent":false,"fingerprints":["4a52eb97308ef12bb499"]}');
INSERT INTO "results" VALUES('8a5abcb85b2d7828',3,'6f13b14e01c0ebf9fdcaa681','rule_out','',5.39136738303944759026e-03,'{"answer":{"probability":0.005391367383039448,"predicted_class":"benign","mutual_information":0.00019074981500459554,"variance":5.025531594552334e-6,"entropy":0.07115844781839285,"unfamiliarity":1.3321097913080853,"tier":"rule_out","reason":"","member_1":0.011172450161329154,"member_2":0.015655989653539447,"xmin":90.0,"ymin":50.0,"xmax":170.0,"ymax":120.0,"box_source":"given","box_confidence":null,"box_frame":null,"lesions":"","model":"8a5abcb85b2d7828","notices":["This model''s trunk started from random weights, not pretrained ones. It is for tests only."]},"error":"","absent":false,"fingerprints":["4a52eb97308ef12bb499"]}');
INSERT INTO "results" VALUES('8a5abcb85b2d7828',1,'8055721e7907f9307e84e642','rule_in','',9.79507611580388681815e-01,'{"answer":{"probability":0.9795076115803887,"predicted_class":"malignant","mutual_information":0.000024070272311188523,"variance":2.683439072043269e-6,"entropy":0.2249271328245875,"unfamiliarity":1.0794508965195382,"tier":"rule_in","reason":"","member_1":0.942377896386518,"member_2":0.9391016552036725,"xmin":96.0,"ymin":51.0,"xmax":164.0,"ymax":118.0,"box_source":"given","box_confidence":null,"box_frame":null,"lesions":"","model":"8a5abcb85b2d7828","notices":["This model''s trunk started from random weights, not pretrained ones. It is for tests only."]},"error":"","absent":false,"fingerprints":["97aae3f6d9d85b6c7e95"]}');
INSERT INTO "results" VALUES('8a5abcb85b2d7828',4,'1543c7606532573c1dd48cee','rule_out','',9.96421387525194338086e-03,'{"answer":{"probability":0.009964213875251943,"predicted_class":"benign","mutual_information":0.002634726056247455,"variance":0.00010655816954887642,"entropy":0.1039106469511811,"unfamiliarity":1.124107550728363,"tier":"rule_out","reason":"","member_1":0.03184623751869702,"member_2":0.01120083419990701,"xmin":92.0,"ymin":46.0,"xmax":184.0,"ymax":107.0,"box_source":"given","box_confidence":null,"box_frame":null,"lesions":"","model":"8a5abcb85b2d7828","notices":["This model''s trunk started from random weights, not pretrained ones. It is for tests only."]},"error":"","absent":false,"fingerprints":["1c9fc1bfc6135e3e735e"]}');
CREATE TABLE revealed (name TEXT NOT NULL, number INTEGER NOT NULL, PRIMARY KEY (name, number)) WITHOUT ROWID;
CREATE TABLE views (
        number INTEGER NOT NULL, digest TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (number, digest, name)
    ) WITHOUT ROWID;
INSERT INTO "views" VALUES(2,'14980e673541328b7bbf07ef800804197e81a5db909cca052f5ce9a92e4c269f','synthetic-first-0000.png');
INSERT INTO "views" VALUES(4,'a1aedfc5acbc83c794d27314a3e685260ce2395c245378bbf274978ea66d30af','synthetic-first-0001.png');
INSERT INTO "views" VALUES(1,'a311dd1fcaff0d9a176b9421874991080e51320919010783561289183bb2c11d','synthetic-first-0002.png');
INSERT INTO "views" VALUES(3,'9474896c4b5a6b4105294e1945f3c6a113b5b87963b06186728f7a35569ce09a','synthetic-first-0003.png');
CREATE INDEX images_by_place ON images (place);
CREATE INDEX cases_by_id ON cases (id);
CREATE INDEX cases_of_plans ON cases (plan) WHERE plan != '';
CREATE INDEX views_by_digest ON views (digest);
CREATE INDEX views_by_name ON views (name);
CREATE INDEX changes_by_case ON changes (number);
CREATE INDEX results_in_brief ON results (model, number, inputs, tier, reason, probability);
CREATE INDEX results_by_case ON results (number);
CREATE INDEX results_absent ON results (tier) WHERE tier = 'absent';
CREATE INDEX instances_by_case ON instances (number);
CREATE INDEX outbox_by_state ON outbox (state, due);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('cases',4);
INSERT INTO "sqlite_sequence" VALUES('changes',8);
COMMIT;
PRAGMA user_version = 2;
