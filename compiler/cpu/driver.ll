; Runs a table of launches on a team of threads, within one native call.
;
; Each thread owns an equal range of a launch's tasks, so the same data meets the same core from one launch to
; the next. When its range is done it takes tasks from the others. A launch is over when all its tasks are
; counted as finished, so nobody waits for a thread that is merely late.

%Job = type {
  ptr,  ; 0 launches: pairs of (address of its parts, number of tasks)
  i64,  ; 1 number of launches
  ptr,  ; 2 counters, zeroed: a row of finished tasks per launch, then a row of started ones for each thread
  i64,  ; 3 length of a row of counters
  ptr,  ; 4 scratch
  i64,  ; 5 bytes of scratch per thread
  ptr,  ; 6 GOMP_parallel
  ptr,  ; 7 omp_get_thread_num
  ptr,  ; 8 omp_get_num_threads
  i64,  ; 9 status, in the low half
  [0 x i64]  ; 10 pointers
}
%Launch = type { ptr, i64 }
%Part = type { ptr, ptr, i64, i64 }  ; function, arguments, first task, end of its tasks

declare i32 @sched_yield()

define internal i64 @field(ptr %job, i64 %number) alwaysinline {
  %address = getelementptr i64, ptr %job, i64 %number
  %value = load i64, ptr %address
  ret i64 %value
}

define internal ptr @pointer(ptr %job, i64 %number) alwaysinline {
  %address = getelementptr ptr, ptr %job, i64 %number
  %value = load ptr, ptr %address
  ret ptr %value
}

; Rounds up, so that a lone task falls to the calling thread.
define internal i64 @range_start(i64 %tasks, i64 %owner, i64 %threads) alwaysinline {
  %scaled = mul i64 %tasks, %owner
  %raised = add i64 %scaled, %threads
  %ceiling = sub i64 %raised, 1
  %start = udiv i64 %ceiling, %threads
  ret i64 %start
}

; Runs what is left of one thread's range, and returns how many tasks that was.
define internal i64 @drain(ptr %job, ptr %parts, ptr %started, i64 %first, i64 %end, ptr %scratch) {
entry:
  %status = getelementptr %Job, ptr %job, i64 0, i32 9
  %pointers = getelementptr %Job, ptr %job, i64 0, i32 10
  br label %next
next:
  %count = phi i64 [0, %entry], [%counted, %run]
  %cursor = phi ptr [%parts, %entry], [%part, %run]
  %seen = load atomic i64, ptr %started monotonic, align 8
  %likely = add i64 %first, %seen
  %worth_trying = icmp slt i64 %likely, %end
  br i1 %worth_trying, label %claim, label %done
claim:
  %ticket = atomicrmw add ptr %started, i64 1 monotonic
  %task = add i64 %first, %ticket
  %claimed = icmp slt i64 %task, %end
  br i1 %claimed, label %find, label %done
find:
  %part = phi ptr [%cursor, %claim], [%following, %find]
  %following = getelementptr %Part, ptr %part, i64 1
  %part_end = call i64 @field(ptr %part, i64 3)
  %found = icmp slt i64 %task, %part_end
  br i1 %found, label %run, label %find
run:
  %function = call ptr @pointer(ptr %part, i64 0)
  %arguments = call ptr @pointer(ptr %part, i64 1)
  %part_first = call i64 @field(ptr %part, i64 2)
  %own = sub i64 %task, %part_first
  call void %function(ptr %arguments, ptr %pointers, i64 %own, ptr %scratch, ptr %status)
  %counted = add i64 %count, 1
  br label %next
done:
  ret i64 %count
}

define void @work(ptr %job, i64 %me, i64 %threads) {
entry:
  %launches = call ptr @pointer(ptr %job, i64 0)
  %launch_count = call i64 @field(ptr %job, i64 1)
  %counters = call ptr @pointer(ptr %job, i64 2)
  %row = call i64 @field(ptr %job, i64 3)
  %all_scratch = call ptr @pointer(ptr %job, i64 4)
  %scratch_bytes = call i64 @field(ptr %job, i64 5)
  %scratch_at = mul i64 %scratch_bytes, %me
  %scratch = getelementptr i8, ptr %all_scratch, i64 %scratch_at
  %status = getelementptr %Job, ptr %job, i64 0, i32 9
  br label %launch
launch:
  %number = phi i64 [0, %entry], [%next_number, %over]
  %record = getelementptr %Launch, ptr %launches, i64 %number
  %parts = call ptr @pointer(ptr %record, i64 0)
  %tasks = call i64 @field(ptr %record, i64 1)
  %finished = getelementptr i64, ptr %counters, i64 %number
  %lone = icmp sle i64 %tasks, 1
  %ranges = select i1 %lone, i64 1, i64 %threads
  br label %range
range:
  %distance = phi i64 [0, %launch], [%next_distance, %check]
  %unwrapped = add i64 %me, %distance
  %owner = urem i64 %unwrapped, %threads
  %next_owner = add i64 %owner, 1
  %first = call i64 @range_start(i64 %tasks, i64 %owner, i64 %threads)
  %end = call i64 @range_start(i64 %tasks, i64 %next_owner, i64 %threads)
  %owner_row = mul i64 %next_owner, %row
  %started = getelementptr i64, ptr %finished, i64 %owner_row
  %count = call i64 @drain(ptr %job, ptr %parts, ptr %started, i64 %first, i64 %end, ptr %scratch)
  %any = icmp ne i64 %count, 0
  br i1 %any, label %report, label %check
report:
  %before = atomicrmw add ptr %finished, i64 %count release
  br label %check
check:
  %next_distance = add i64 %distance, 1
  %so_far = load atomic i64, ptr %finished monotonic, align 8
  %unfinished = icmp slt i64 %so_far, %tasks
  %more_ranges = icmp slt i64 %next_distance, %ranges
  %keep_looking = and i1 %unfinished, %more_ranges
  br i1 %keep_looking, label %range, label %wait
wait:
  %spins = phi i64 [0, %check], [%next_spins, %spin], [%next_spins, %yield]
  %total = load atomic i64, ptr %finished acquire, align 8
  %code = load atomic i32, ptr %status monotonic, align 4
  %fine = icmp eq i32 %code, 0
  %waiting = icmp slt i64 %total, %tasks
  %keep_waiting = and i1 %waiting, %fine
  br i1 %keep_waiting, label %spin, label %over
spin:
  call void @relax()
  %next_spins = add i64 %spins, 1
  %patient = icmp slt i64 %spins, 4096
  br i1 %patient, label %wait, label %yield
yield:
  %ignored = call i32 @sched_yield()
  br label %wait
over:
  %next_number = add i64 %number, 1
  %more = icmp slt i64 %next_number, %launch_count
  %go_on = and i1 %more, %fine
  br i1 %go_on, label %launch, label %done
done:
  ret void
}

define internal void @team_member(ptr %job) {
  %thread_num = call ptr @pointer(ptr %job, i64 7)
  %num_threads = call ptr @pointer(ptr %job, i64 8)
  %me = call i32 %thread_num()
  %threads = call i32 %num_threads()
  %wide_me = zext i32 %me to i64
  %wide_threads = zext i32 %threads to i64
  call void @work(ptr %job, i64 %wide_me, i64 %wide_threads)
  ret void
}

define void @work_in_team(ptr %job, i32 %threads) {
  %parallel = call ptr @pointer(ptr %job, i64 6)
  call void %parallel(ptr @team_member, ptr %job, i32 %threads, i32 0)
  ret void
}
